"""vLLM's multimodal processor, driven in two steps, with the decoders before it and the sending after.

vLLM gives its processor a prompt with one placeholder for each item, and all the items, decoded. The
processor makes tensors of each item, and replaces its placeholder by as many tokens as the encoder will fill.

Here `process` does the first half for one item alone. So a failure is known to be that item's, and the result
can be kept under the hash of the file. `expand` does the second half for a prompt: it names the items by
their hashes, and gives the processor a cache that holds just those.

`process` must have one thread to itself: some processors use numba, which aborts if it is entered twice.
`expand` makes no tensors and changes nothing, so any number of threads may run it meanwhile.
"""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import msgspec
import torch
from cachetools import LRUCache
from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import get_model_cls
from vllm.multimodal.cache import engine_receiver_cache_from_config
from vllm.multimodal.cache.base import BaseMultiModalProcessorCache, MultiModalCache
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.multimodal.media import AudioMediaIO, ImageMediaIO, MediaDecodedBudget, VideoMediaIO
from vllm.multimodal.processing import ProcessorInputs, TimingContext
from vllm.multimodal.video import get_video_loader_backend_for_processor
from vllm.transformers_utils.processor import get_video_processor_cls_name
from vllm.utils.torch_utils import set_default_torch_num_threads
from vllm.v1.engine import EngineCoreRequest

from app.engine import patches
from app.engine.client.given_media import GivenMediaReader
from app.errors import one_line
from app.media.decoders import Decoder, Load, check_aspect_ratio, decode_image
from app.media.media_items import (
    MODEL_MODALITIES,
    MediaError,
    MediaFile,
    Modality,
    NeedsFiles,
    PlacedMedia,
    ProcessedMedia,
    out_of_memory,
    too_large,
)
from app.sandbox import SandboxLimits

# An image's limits grow with --max-image-pixels.
_MIN_IMAGE_SECONDS = 10
_PIXELS_PER_SECOND = 6 * 10**6
_BASE_BYTES = 2**28
_BYTES_PER_PIXEL = 24
# A video's decoder goes through every frame, though it keeps only a few.
_CLIP_SECONDS = 120
# vLLM's decoders copy their result, and have threads with heaps of their own.
_CLIP_COPIES = 3
_CLIP_BASE_BYTES = 2**31

_UNTIMED = TimingContext(enabled=False)
# Kimi K2.5 and its like have one modality for images and for pieces of video.
_CHUNK = "vision_chunk"
# A field up to this size describes the item, as a grid does, and a prompt may depend on it.
_MAX_METADATA_FIELD_BYTES = 2**12


class _ProcessedItem(NamedTuple):
    hash: str
    tensors: Any
    prompt_updates: Sequence[Any]


class MediaProcessor:
    """Makes the model's tensors and prompt tokens for media, as the media library's `ModelProcessor`."""

    def __init__(self, config: VllmConfig, processor: Any, encoder_tokens: int, max_pixels: int) -> None:
        model, options = config.model_config, config.model_config.get_multimodal_config()
        self._processor = processor
        self._model_class = get_model_cls(model)
        self.decoders = _decoders_for(model, processor.info, max_pixels)
        self.given = GivenMediaReader(model)
        allowed = processor.info.allowed_mm_limits
        self._modalities: dict[Modality, str] = {modality: modality for modality in MODEL_MODALITIES}
        if _CHUNK in allowed:
            self._modalities["image"] = _CHUNK
        # The maximum number of items in a prompt, for each modality that the model takes.
        self.limits = {
            modality: allowed[name] for modality, name in self._modalities.items() if allowed.get(name)
        }
        self.identity = repr((model.model, options.mm_processor_kwargs, options.media_io_kwargs)).encode()
        self.cache_bytes = int(options.mm_processor_cache_gb * 2**30)
        # The scheduler would keep an item that is larger waiting for ever.
        self._encoder_tokens = encoder_tokens
        self._encodes_all_at_once = not config.scheduler_config.enable_chunked_prefill

    def placeholder(self, modality: Modality, number: int) -> str | None:
        """What stands for the item with this number, from 1, if the model's code knows."""
        return self._model_class.get_placeholder_str(modality, number)

    def process(self, file: MediaFile, load: Load) -> ProcessedMedia:
        """Decode one file, and make its tensors. Raises `MediaError` about the item."""
        modality = self._modalities[file.modality]
        try:
            with set_default_torch_num_threads():
                decoded = load()
                inputs = self._inputs([], [file], [self._as_item(file, decoded)], [file.digest])
                made = patches.process_items(self._processor, inputs, _UNTIMED)
            updates = made.prompt_updates[modality][0]
            result = _ProcessedItem(made.hashes[modality][0], made.kwargs[modality][0], updates)
            tokens = _encoder_tokens(result.prompt_updates[0].content)
        except MediaError:
            raise
        # Each model has its own requirements, such as on an image's proportions, and its own exceptions.
        except Exception as error:
            _check_memory(error)
            raise MediaError(f"is refused by the model's processor: {_reason(error)}") from None
        if tokens > self._encoder_tokens:
            raise too_large(
                f"takes {tokens} tokens, and the model's encoder has room for {self._encoder_tokens}."
            )
        for field in result.tensors.values():
            if isinstance(field.data, torch.Tensor):
                field.data = field.data.contiguous()  # Otherwise each sending would copy it.
        tensor_bytes = MultiModalCache.get_item_size(result.tensors)
        return ProcessedMedia(
            file.digest, tokens, tensor_bytes, _decoded_bytes(file.modality, decoded), result
        )

    def without_tensors(self, item: ProcessedMedia) -> ProcessedMedia:
        fields = {
            name: replace(field, data=None)
            for name, field in item.result.tensors.items()
            if MultiModalCache.get_leaf_size(field) > _MAX_METADATA_FIELD_BYTES
        }
        return replace(item, result=item.result._replace(tensors=item.result.tensors | fields))

    def expand(
        self, tokens: "array[int]", items: Sequence[tuple[MediaFile, ProcessedMedia]]
    ) -> tuple["array[int]", list[PlacedMedia]]:
        """Replace each item's placeholder in a prompt by the tokens that the encoder will fill.

        `items` are in the order of their placeholders. Raises `MediaError` about the prompt as a whole. After
        `NeedsFiles`, call it again on the thread of `process`, with each item's `decoded`.
        """
        has_files = any(item.decoded is not None for _, item in items)
        try:
            expanded = self._together(tokens, items) if has_files else self._from_cache(tokens, items)
        except NeedsFiles:
            raise
        except Exception as error:
            _check_memory(error)
            raise MediaError(f"The model's processor refuses this prompt: {_reason(error)}") from None
        files = defaultdict(list)
        for file, _ in items:
            files[self._modalities[file.modality]].append(file)
        placed = _placed(expanded, files)
        self.check_encoder_room(placed)
        return array("i", expanded["prompt_token_ids"]), placed

    def _from_cache(self, tokens: "array[int]", items: Sequence[tuple[MediaFile, ProcessedMedia]]) -> Any:
        files = [file for file, _ in items]
        results = [processed.result for _, processed in items]
        prompt = _with_written_items(tokens.tolist(), results)
        inputs = self._inputs(prompt, files, [None] * len(files), [file.digest for file in files])
        inputs.cache = cache = _KnownItems(results)
        try:
            return self._processor.apply(inputs, _UNTIMED)
        except Exception:
            if cache.was_asked:
                raise
            raise NeedsFiles from None

    def _together(self, tokens: "array[int]", items: Sequence[tuple[MediaFile, ProcessedMedia]]) -> Any:
        """Process all the items at once, for a processor that uses no cache.

        DeepSeek-VL2's tiles, for one, depend on the number of items.
        """
        files = [file for file, _ in items]
        set_digest = hashlib.sha256("".join(file.digest for file in files).encode()).hexdigest()
        names = [f"{file.digest}-{set_digest}" for file in files]
        decoded = [self._as_item(file, item.decoded) for file, item in items]
        with set_default_torch_num_threads():
            return self._processor.apply(self._inputs(tokens.tolist(), files, decoded, names), _UNTIMED)

    def _as_item(self, file: MediaFile, decoded: Any) -> Any:
        if self._modalities[file.modality] == _CHUNK:
            return {"type": "image", "image": decoded, "uuid": None}
        return decoded

    def _inputs(
        self, prompt: list[int], files: Sequence[MediaFile], decoded: Sequence[Any], names: Sequence[str]
    ) -> Any:
        data, uuids = defaultdict(list), defaultdict(list)
        for file, value, name in zip(files, decoded, names, strict=True):
            data[self._modalities[file.modality]].append(value)
            uuids[self._modalities[file.modality]].append(name)
        return ProcessorInputs(prompt, self._processor.info.parse_mm_data(dict(data)), dict(uuids))

    def check_encoder_room(self, placed: Sequence[PlacedMedia]) -> None:
        """Refuse media that the encoder can't hold. vLLM's `InputProcessor` never sees our prompts."""
        sizes = {item.hash: item.feature.mm_position.get_num_embeds() for item in placed}.values()
        needed = sum(sizes) if self._encodes_all_at_once else max(sizes, default=0)
        if needed > self._encoder_tokens:
            room = f"the model's encoder has room for {self._encoder_tokens}"
            raise MediaError(f"The media take {needed} tokens at once, and {room}.")


class _KnownItems(BaseMultiModalProcessorCache):
    """A cache of one prompt's items. Unlike vLLM's, it can't lose one while the prompt is being made."""

    def __init__(self, results: Sequence[_ProcessedItem]) -> None:
        self._items = {result.hash: (result.tensors, result.prompt_updates) for result in results}
        self.was_asked = False

    def is_cached_item(self, mm_hash: str) -> bool:
        self.was_asked = True
        return mm_hash in self._items

    def get_and_update_item(self, mm_item: Any, mm_hash: str) -> Any:
        return self._items[mm_hash]

    def _nothing_to_do(self, *args: Any, **options: Any) -> None:
        pass

    touch_sender_cache_item = clear_cache = _nothing_to_do

    def make_stats(self, *, delta: bool = False) -> NoReturn:
        raise NotImplementedError


def _with_written_items(prompt: list[int], results: Sequence[_ProcessedItem]) -> list[int]:
    """The prompt with all the tokens of each item for which the processor looks for no placeholder.

    In Mistral's format the tokenizer writes those. Here it has left only each item's first.
    """
    position = 0
    for result in results:
        update = result.prompt_updates[0]
        if update.target == []:
            position = prompt.index(update.content.full[0], position)
            prompt[position : position + 1] = update.content.full
            position += len(update.content.full)
    return prompt


def _encoder_tokens(replacement: Any) -> int:
    """How many of the tokens that replace a placeholder are filled by the encoder."""
    if replacement.is_embed is None:
        return len(replacement.full)
    return int(replacement.is_embed(replacement.full).sum())


def _placed(expanded: Any, files: Mapping[str, list[MediaFile]]) -> list[PlacedMedia]:
    """The items of an expanded prompt, in their order there, which the scheduler relies on."""
    placed = []
    for modality, positions in expanded["mm_placeholders"].items():
        hashes, tensors = expanded["mm_hashes"][modality], expanded["mm_kwargs"][modality]
        # A video's sound may be an item too, and has no file of its own.
        origins = ((file.digest, file.source) for file in files[modality])
        for position, item_hash, data in zip(positions, hashes, tensors, strict=True):
            feature = MultiModalFeatureSpec(data, modality, item_hash, position, mm_hash=item_hash)
            origin = next(origins, ("", ""))
            placed.append(
                PlacedMedia(modality, item_hash, position.offset, position.length, feature, *origin)
            )
    return sorted(placed, key=lambda item: item.offset)


class SentTensors:
    """Remembers which tensors a launch of the engine has been sent, so that each is sent only once.

    With one front-end, the engine keeps the tensors that it is sent, up to --mm-processor-cache-gb, and a
    request may name them by their hash alone. This is a cache of the same size, but the two can differ. The
    engine then refuses the request before it does anything else with it, and names what it lacks. That
    sequence is sent again with all its tensors, which can't fail in the same way.
    """

    def __init__(self, capacity: int) -> None:
        # The size of each item, by its hash.
        self._sizes = LRUCache[str | None, int](capacity, getsizeof=lambda size: size)

    def without_known(self, request: EngineCoreRequest) -> EngineCoreRequest:
        """The request without the tensors that the engine has. It must be the next one that is sent."""
        # The engine marks all that a request names as used, before it takes in anything new.
        for feature in request.mm_features or ():
            self._sizes.get(feature.mm_hash)
        features = []
        for feature in request.mm_features or ():
            if feature.data is None or feature.mm_hash in self._sizes:
                features.append(replace(feature, data=None))
                continue
            features.append(feature)
            size = MultiModalCache.get_item_size(feature.data)
            if 0 < size <= self._sizes.maxsize:
                self._sizes[feature.mm_hash] = size
        return msgspec.structs.replace(request, mm_features=features)


def engine_cache_bytes(config: VllmConfig) -> int:
    """The size of the engine's cache of tensors. It is 0 with several front-ends or data parallelism."""
    if engine_receiver_cache_from_config(config) is None:
        return 0
    return int(config.model_config.get_multimodal_config().mm_processor_cache_gb * 2**30)


def _decoders_for(config: ModelConfig, info: Any, max_pixels: int) -> dict[Modality, Decoder]:
    """A decoder for each modality, set up by --media-io-kwargs, with the limits of its sandbox."""
    multimodal = config.get_multimodal_config()
    options = multimodal.media_io_kwargs
    background = tuple(ImageMediaIO(**options.get("image", {})).rgba_background_color)
    video_options = {}
    if info.allowed_mm_limits.get("video"):
        backend = get_video_loader_backend_for_processor(get_video_processor_cls_name(config))
        video_options = {"video_backend": backend, **info.get_video_frame_limits()} | options.get("video", {})
    for_images = _limits(
        max(_MIN_IMAGE_SECONDS, max_pixels // _PIXELS_PER_SECOND), _BASE_BYTES + _BYTES_PER_PIXEL * max_pixels
    )
    clip_bytes = _CLIP_BASE_BYTES + _CLIP_COPIES * (envs.VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES or 2**32)
    for_clips = _limits(_CLIP_SECONDS, clip_bytes)
    is_on_gpu = multimodal.use_gpu_video_backend() or video_options.get("device", "cpu") != "cpu"
    decode_audio = partial(_decode_audio, options.get("audio", {}))
    # Some models register a loader in their own module, which the sandbox imports when it unpickles this.
    decode_video = partial(_decode_video, VideoMediaIO(ImageMediaIO(), **video_options))
    return {
        "image": Decoder(partial(decode_image, max_pixels=max_pixels, background=background), for_images),
        "audio": Decoder(decode_audio, for_clips, allows_torch=True),
        "video": Decoder(decode_video, for_clips, allows_torch=True, is_on_gpu=is_on_gpu),
    }


def _limits(cpu_seconds: int, memory_bytes: int) -> SandboxLimits:
    return SandboxLimits(
        cpu_seconds=cpu_seconds,
        memory_bytes=memory_bytes,
        max_jobs=3,
        max_jobs_per_sender=2,
        wall_seconds=6 * cpu_seconds,
    )


def _decode_audio(options: dict[str, Any], data: bytes) -> Any:
    return _decoded("audio", AudioMediaIO(decoded_budget=MediaDecodedBudget(), **options), data)


def _decode_video(reader: VideoMediaIO, data: bytes) -> Any:
    reader.image_io.decoded_budget = MediaDecodedBudget()
    video = _decoded("video", reader, data)
    frames = video[0]
    if frames.shape[-1] == 3:  # Not the layout of frames on the GPU.
        check_aspect_ratio(frames.shape[2], frames.shape[1])
    return video


def _decoded(modality: Modality, reader: Any, data: bytes) -> Any:
    try:
        return reader.load_bytes(data)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    # Each of the libraries behind vLLM's decoders has exceptions of its own.
    except Exception as error:
        raise MediaError(f"could not be decoded as {modality}: {_reason(error)}") from None


def _decoded_bytes(modality: Modality, decoded: Any) -> int:
    """The memory of a decoded item. Pillow takes four bytes for a pixel, and a clip is an array."""
    return 4 * decoded.width * decoded.height if modality == "image" else decoded[0].nbytes


def _reason(error: Exception) -> str:
    """Another library's message, fit for a client."""
    return one_line(error)[:300] or type(error).__name__


def _check_memory(error: Exception) -> None:
    """Raise a 503 if `error` says that this process is short of memory, which is not the item's fault."""
    # On the CPU, PyTorch raises a plain `RuntimeError`. Both vLLM and transformers wrap what they catch.
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(cause):
            raise out_of_memory() from None
        cause = cause.__cause__
