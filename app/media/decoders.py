"""Decodes a client's file in a sandbox, so that no file takes more than its time and memory.

No list of checks could do that: a few bytes of scans, chunks or metadata can ask a decoder for any amount of
work, and native code can't be stopped from a thread.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import BytesIO
from typing import Any

from PIL import Image, ImageOps, UnidentifiedImageError

from app.media.media_items import MediaError, MediaFile, too_large
from app.sandbox import Overrun, Sandbox, SandboxLimits

# Takes a file's bytes, and raises `MediaError`. The sandbox must be able to import it.
Decode = Callable[[bytes], Any]
# Gives a file's pixels or samples, on the processor's thread.
Load = Callable[[], Any]

Colour = tuple[int, int, int]

# Qwen-VL's own limit. A processor that scales the short side up to a fixed length makes a thin image huge.
MAX_ASPECT_RATIO = 200
# Each scan walks the whole picture, however few bytes it has. Encoders write about ten.
MAX_JPEG_SCANS = 100

# Pillow has dozens of other decoders, and some of them start programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# The end of the picture, or a marker that begins a segment. Compressed data never hold one.
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"


class Decoder:
    """Decodes the files of one modality, in a sandbox that starts with the first file."""

    def __init__(
        self, decode: Decode, limits: SandboxLimits, *, allows_torch: bool = False, is_on_gpu: bool = False
    ) -> None:
        self._decode = decode
        self._sandbox = Sandbox(_Worker, decode, limits=limits, allows_torch=allows_torch, lazy=True)
        # Frames on the GPU can't leave their process, and vLLM sets memory aside for only this one.
        self._is_on_gpu = is_on_gpu
        # An item holds it until it has been processed, so it bounds the decoded items in memory too.
        self.semaphore = self._sandbox.semaphore

    async def decode(self, file: MediaFile) -> Load:
        """Decode a file, with `semaphore` held. Raises `MediaError` for a bad file, or else a 503."""
        if self._is_on_gpu:
            return partial(self._decode, file.data)
        try:
            decoded = await self._sandbox.run("decode", file.data)
        except Overrun:
            raise too_large("takes too much time or memory to decode.") from None
        if isinstance(decoded, MediaError):
            raise MediaError(decoded.message, decoded.reason)
        return lambda: decoded


class _Worker:
    """A decoder's part in the sandbox, out of which a `MediaError` can be returned but not raised."""

    def __init__(self, decode: Decode) -> None:
        self._decode = decode
        Image.init()  # Otherwise each job would import Pillow's formats.

    def decode(self, data: bytes) -> Any:
        try:
            return self._decode(data)
        except MediaError as error:
            return error


def decode_image(data: bytes, max_pixels: int, background: Colour = (255, 255, 255)) -> Image.Image:
    """Decode an image as a browser would show it: upright, in RGB, and without its metadata.

    Of an animation, this gives the first frame. For a client's file it must run in a `Decoder`.
    """
    image = _open_image(data, max_pixels)
    # Damaged metadata raise all kinds of errors, and viewers show the picture all the same.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "I;16":
        # Pillow would clip these values to 255, which makes nearly all of them white.
        image = image.point(lambda value: value / 257).convert("L")
        image.info.pop("transparency", None)
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        front = _converted(image, "RGBA")
        image = Image.new("RGB", image.size, background)
        image.paste(front, mask=front)
    image = _converted(image, "RGB")
    image.info.clear()
    return image


def check_aspect_ratio(width: int, height: int) -> None:
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        limit = f"one side may be at most {MAX_ASPECT_RATIO} times the other"
        raise MediaError(f"has {width} by {height} pixels, and {limit}.", "it is too thin")


def _open_image(data: bytes, max_pixels: int) -> Image.Image:
    try:
        image = Image.open(BytesIO(data), formats=_FORMATS)
        if image.width * image.height > max_pixels:  # So far only the header has been read.
            size = f"{image.width} by {image.height} pixels"
            raise too_large(f"has {size}, and the limit is {max_pixels} in all (--max-image-pixels).")
        check_aspect_ratio(*image.size)
        if image.format in ("JPEG", "MPO"):
            _check_scans(data)
        image.load()
    except (MediaError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise MediaError("is not a PNG, JPEG, WebP or GIF image.") from None
    except Image.DecompressionBombError:
        raise too_large("has more pixels than --max-image-pixels can allow.") from None
    # Which error a damaged file gives depends on where the damage is.
    except Exception:
        raise MediaError("is an image that is damaged or cut short.") from None
    return image


def _check_scans(data: bytes) -> None:
    """Refuse a JPEG with too many scans, which would only run into the time limit. Thumbnails don't count."""
    scans = position = 0
    while (marker := _JPEG_MARKER.search(data, position)) and marker[0] != _END_OF_IMAGE:
        scans += marker[0] == _START_OF_SCAN
        if scans > MAX_JPEG_SCANS:
            raise MediaError(f"is a JPEG with more than {MAX_JPEG_SCANS} scans.")
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])


def _converted(image: Image.Image, mode: str) -> Image.Image:
    """The image in this mode. `convert` would copy one that has the mode already."""
    return image if image.mode == mode else image.convert(mode)
