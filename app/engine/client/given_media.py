"""Checks the tensors and the places that a client gives for media, and writes tensors in the same form.

A tensor of the wrong shape, or a range of the wrong length, raises inside a step and kills the engine. What
is right differs with each model, and only its processor knows. So a client's item is never taken on its own
word. It must have a *pattern*: an item that the processor has made here, with the same fields and shapes, the
same grids and masks, and the same tokens. Only the pixels are then the client's, and all else is the
pattern's. For an image that the server has not seen, the pattern is made from a blank one of the same size.

The form is vLLM's `MultiModalKwargsItem` as msgpack, in base64. vLLM's own decoder is not used, since it
calls factories that the data name, and can be allowed to unpickle.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Annotated, Any

import numpy as np
import pybase64
import torch
from blake3 import blake3
from msgspec import DecodeError, Meta, Raw, Struct, msgpack
from vllm.config import ModelConfig
from vllm.multimodal.cache.base import MultiModalCache
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.v1.serial_utils import CUSTOM_TYPE_RAW_VIEW, MsgpackEncoder

from app.engine import patches
from app.media.media_items import GivenMedia, MediaError, PlacedMedia, ProcessedMedia

# An item's values, by the names of their fields.
Tensors = dict[str, torch.Tensor]

_MAX_FIELDS = 16
_MAX_NUMBERS_BYTES = 2**12
# Each costs a run of the processor.
_MAX_SIZES = 10
_MAX_TILES = 256
# Far above any normalized pixel, and far below what overflows 16 bits in the encoder's first layer.
_MAX_PIXEL = 1024
# How far from a whole number a pixel may lie once its normalization is undone.
_MAX_ROUNDING = 0.1
_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in (
        *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
        *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
    )
}


class _Field(Struct):
    """How a field is batched is the pattern's to say, so that is not read."""

    data: Raw


_Shape = Annotated[list[Annotated[int, Meta(ge=1, lt=2**31)]], Meta(max_length=8)]
_ITEM = msgpack.Decoder(
    Annotated[dict[Annotated[str, Meta(max_length=64)], _Field], Meta(max_length=_MAX_FIELDS)]
)
_TENSOR = msgpack.Decoder(tuple[Annotated[str, Meta(max_length=16)], _Shape, msgpack.Ext])


class GivenMediaReader:
    """Makes items of one model from what a client gives. Any thread may use it. It raises `MediaError`."""

    def __init__(self, model: ModelConfig) -> None:
        patch = getattr(getattr(model.hf_config, "vision_config", None), "patch_size", None)
        self._patch = patch if isinstance(patch, int) else 1
        # The positions of such a model are counted from where each range begins.
        self._needs_whole_ranges = model.uses_mrope
        self._normalization = cache(partial(patches.pixel_normalization, model))

    def decode(self, given: GivenMedia) -> Tensors:
        """The values of an item that has tensors. Its later parts take the place of earlier ones."""
        try:
            parts = [_ITEM.decode(pybase64.b64decode(part, validate=True)) for part in given.tensors]
            return {name: _tensor(name, field.data) for part in parts for name, field in part.items()}
        except (DecodeError, ValueError, RecursionError):
            raise MediaError(
                "has tensors that are not a MultiModalKwargsItem of vLLM's, in base64."
            ) from None

    def sizes(self, tensors: Tensors, max_pixels: int) -> list[tuple[int, int]]:
        """The widths and heights from which these tensors may have been made, the likeliest first."""
        sizes = dict.fromkeys([*self._stated_sizes(tensors), *_tiled_sizes(tensors)])
        # No processor makes fewer values than it has pixels left, so a small body can't cost much.
        max_pixels = min(max_pixels, sum(tensor.numel() for tensor in tensors.values()))
        return [size for size in sizes if min(size) > 0 and math.prod(size) <= max_pixels][:_MAX_SIZES]

    def adopt(self, tensors: Tensors, pattern: ProcessedMedia, scope: str) -> ProcessedMedia:
        """The pattern with the client's pixels, under a hash of those. The client's own is never used."""
        fields = pattern.result.tensors
        if tensors.keys() != fields.keys():
            raise MediaError(f"has the fields {sorted(tensors)}, and the model takes {sorted(fields)}.")
        pixels = {}
        for name, field in fields.items():
            if _is_pixels(field.data):
                pixels[name] = self._checked_pixels(name, tensors[name], field.data)
            elif not _is_same(tensors[name], field.data):
                raise MediaError(
                    f"has a value in {name} that the model's processor doesn't give such an item."
                )
        if all(torch.equal(data, fields[name].data) for name, data in pixels.items()):
            return pattern
        hasher = blake3(f"{pattern.digest} {scope}\n".encode())
        for data in pixels.values():
            hasher.update(memoryview(data.view(torch.uint8).numpy()).cast("B"))
        digest = hasher.hexdigest()
        item = MultiModalKwargsItem(
            {name: replace(field, data=pixels.get(name, field.data)) for name, field in fields.items()}
        )
        return replace(pattern, digest=digest, result=pattern.result._replace(hash=digest, tensors=item))

    def place(self, tokens: "array[int]", given: GivenMedia, item: ProcessedMedia) -> PlacedMedia:
        """The item in the range that the client has given it, which lies within `tokens`.

        That range is all that the processor writes for the item or, for an image, only the part from the
        first token that the encoder fills to the last. TRL gives the latter.
        """
        update = item.result.prompt_updates[0]
        if update.modality != given.modality:
            raise MediaError(f"is of the modality {update.modality}.")
        written = update.content.full
        mask = update.content.is_embed(written) if update.content.is_embed else None
        filled = range(len(written)) if mask is None else mask.nonzero().flatten().tolist()
        inner = slice(filled[0], filled[-1] + 1)
        # Some tokenizers join the newlines at an image's edges with those around it.
        checked = inner if given.kind == "image" and not self._needs_whole_ranges else slice(0, len(written))
        if given.length == checked.stop - checked.start:
            written, mask, checked = written[checked], None if mask is None else mask[checked], slice(None)
        if given.length != len(written):
            raise MediaError(f"has a range of {given.length} tokens, and takes {len(written)}.")
        if tokens[given.offset : given.end][checked].tolist() != written[checked]:
            raise MediaError(f"has a range at {given.offset} that doesn't hold its placeholder tokens.")
        if given.is_embed is not None and list(given.is_embed) != _as_list(mask, given.length):
            raise MediaError("has an is_embed that doesn't mark its placeholder tokens.")
        position = PlaceholderRange(given.offset, given.length, None if mask is None or mask.all() else mask)
        name = item.result.hash
        feature = MultiModalFeatureSpec(item.result.tensors, given.modality, name, position, mm_hash=name)
        return PlacedMedia(given.modality, name, given.offset, given.length, feature, item.digest)

    def moved(self, item: PlacedMedia, distance: int) -> PlacedMedia:
        position = replace(item.feature.mm_position, offset=item.offset + distance)
        return replace(item, offset=position.offset, feature=replace(item.feature, mm_position=position))

    def embedded_ids(self, tokens: "array[int]", placed: Sequence[PlacedMedia]) -> "np.ndarray":
        """The ids that the model looks up in its own table: all but those that the encoder fills."""
        is_filled = np.zeros(len(tokens), bool)
        for item in placed:
            is_filled[item.offset : item.offset + item.length] |= self.is_embed(item)
        return np.frombuffer(tokens, np.int32)[~is_filled]

    def is_embed(self, item: PlacedMedia) -> list[bool]:
        """For each token of an item's range, whether the encoder fills it."""
        return _as_list(item.feature.mm_position.is_embed, item.length)

    def encode(self, item: PlacedMedia) -> str:
        """An item's tensors, in the form that `decode` and vLLM read."""
        (packed,) = MsgpackEncoder(size_threshold=2**62).encode(item.feature.data)
        return pybase64.b64encode_as_string(packed)

    def encoded_size(self, item: PlacedMedia) -> int:
        """About the length of what `encode` gives."""
        return MultiModalCache.get_item_size(item.feature.data) * 4 // 3

    def _checked_pixels(self, name: str, given: torch.Tensor, ours: torch.Tensor) -> torch.Tensor:
        if given.shape != ours.shape:
            raise MediaError(f"has the shape {list(given.shape)} in {name}, in place of {list(ours.shape)}.")
        if not given.is_floating_point() and given.dtype != ours.dtype:
            raise MediaError(f"has {given.dtype} in {name}, and the model takes {ours.dtype}.")
        low, high = map(float, given.aminmax())
        if not -_MAX_PIXEL <= low <= high <= _MAX_PIXEL:  # NaN fails this too.
            raise MediaError(f"has a value in {name} that is not from {-_MAX_PIXEL} to {_MAX_PIXEL}.")
        if given.is_floating_point() and not ours.is_floating_point():
            return self._as_bytes(name, given)
        return given.to(ours.dtype)

    def _as_bytes(self, name: str, normalized: torch.Tensor) -> torch.Tensor:
        """The bytes that transformers has made these pixels from. This model's workers normalize them."""
        means, deviations, scale = self._normalization()
        shape, channels = normalized.shape, len(means)
        # An image has a plane for each channel, and a patch has them one after another.
        plane = shape[-2] * shape[-1] if shape[-3:-2] == (channels,) else shape[-1] // channels
        values = normalized.float().reshape(-1, channels, plane) * torch.tensor(deviations)[:, None]
        values.add_(torch.tensor(means)[:, None]).div_(scale)
        rounded = values.round().clamp_(0, 255)
        if values.sub_(rounded).abs_().max() > _MAX_ROUNDING:
            message = f"has values in {name} that are not bytes, normalized as the model's processor does."
            raise MediaError(f"{message} A server with --no-mm-device-do-normalize takes any.")
        return rounded.to(torch.uint8).view(shape)

    def _stated_sizes(self, tensors: Tensors) -> Iterator[tuple[int, int]]:
        """Those that a field states: as a grid of patches, in pixels, or as the place of each patch."""
        for tensor in tensors.values():
            if tensor.is_floating_point() or _is_pixels(tensor):
                continue
            if tensor.numel() in (2, 3):
                height, width = map(int, tensor.flatten()[-2:])
                yield width * self._patch, height * self._patch
                if tensor.numel() == 2:
                    yield width, height
            elif tensor.ndim >= 2 and tensor.shape[-1] == 2:
                right, bottom = map(int, tensor.reshape(-1, 2).amax(0))
                yield (right + 1) * self._patch, (bottom + 1) * self._patch


def _tiled_sizes(tensors: Tensors) -> Iterator[tuple[int, int]]:
    """Those of each grid that whole tiles can form, with or without a last one for the whole image."""
    for tensor in tensors.values():
        if not _is_pixels(tensor) or tensor.ndim < 3:
            continue
        height, width = tensor.shape[-2:]
        tiles = math.prod(tensor.shape[:-3])
        for count in (tiles - 1, tiles) if tiles <= _MAX_TILES else ():
            for rows in range(1, count + 1):
                if count % rows == 0:
                    yield count // rows * width, rows * height


def _tensor(name: str, data: Raw) -> torch.Tensor:
    """A field's value: a tensor, or else a few plain numbers."""
    try:
        dtype_name, shape, content = _TENSOR.decode(data)
    except DecodeError:
        try:
            if len(data) <= _MAX_NUMBERS_BYTES and (numbers := torch.tensor(msgpack.decode(data))).numel():
                return numbers
        except (TypeError, ValueError, RuntimeError, OverflowError):
            pass
        raise MediaError(f"has a field {name!r} that is no tensor, or an empty one.") from None
    dtype = _DTYPES.get(dtype_name)
    if dtype is None:
        raise MediaError(f"has the unknown dtype {dtype_name!r} in {name!r}.")
    buffer = bytearray(content.data)
    if content.code != CUSTOM_TYPE_RAW_VIEW or len(buffer) != math.prod(shape) * dtype.itemsize:
        raise MediaError(f"has a field {name!r} whose bytes are not {dtype_name} of the shape {shape}.")
    return torch.frombuffer(buffer, dtype=dtype).view(shape)


def _is_pixels(data: Any) -> bool:
    """Whether a field is the item's content. Any other describes it, as a grid or a mask does."""
    is_tensor = isinstance(data, torch.Tensor)
    return is_tensor and data.ndim >= 2 and (data.is_floating_point() or data.dtype == torch.uint8)


def _is_same(given: torch.Tensor, ours: Any) -> bool:
    try:
        expected = torch.as_tensor(ours)
    except (TypeError, ValueError, RuntimeError):  # Tensors of several shapes.
        return False
    return given.shape == expected.shape and bool((given == expected).all())


def _as_list(mask: torch.Tensor | None, length: int) -> list[bool]:
    return [True] * length if mask is None else mask.tolist()
