"""How each medium is decoded into what vLLM's processors take, under --media-io-kwargs and which limits."""

from functools import partial
from typing import Any

import torch
from vllm import envs
from vllm.config import ModelConfig
from vllm.multimodal.media import AudioMediaIO, ImageMediaIO, MediaDecodedBudget, VideoMediaIO
from vllm.multimodal.video import get_video_loader_backend_for_processor
from vllm.transformers_utils.processor import get_video_processor_cls_name

from app.media.decoding import Decoder
from app.media.images import check_aspect_ratio, decode_image
from app.media.items import MediaError, Medium, out_of_memory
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


def decoders_for(config: ModelConfig, info: Any, max_pixels: int) -> dict[Medium, Decoder]:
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


def decoded_bytes(medium: Medium, decoded: Any) -> int:
    """Pillow takes four bytes for a pixel. Audio and video are an array and what describes it."""
    return 4 * decoded.width * decoded.height if medium == "image" else decoded[0].nbytes


def brief(error: Exception) -> str:
    """Another library's message, fit for a client."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def check_memory(error: Exception) -> None:
    """Raise a 503 if `error` says that this process is short of memory, which is not the item's fault."""
    # On the CPU, PyTorch raises a plain `RuntimeError`. Both vLLM and transformers wrap what they catch.
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(cause):
            raise out_of_memory() from None
        cause = cause.__cause__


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


def _decoded(medium: Medium, reader: Any, data: bytes) -> Any:
    try:
        return reader.load_bytes(data)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    # Each of the libraries behind vLLM's decoders has exceptions of its own.
    except Exception as error:
        raise MediaError(f"could not be decoded as {medium}: {brief(error)}") from None
