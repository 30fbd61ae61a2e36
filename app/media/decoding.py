"""Decode a client's file in a sandbox, so that no file takes more than its time and memory.

No list of checks could do that: a few bytes of scans, chunks or metadata can ask a decoder for any amount of
work, and native code can't be stopped from a thread.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from PIL import Image

from app.media.items import MediaError, MediaFile, too_large
from app.sandbox import Overrun, Sandbox, SandboxLimits

# Takes a file's bytes, and raises `MediaError`. The sandbox must be able to import it.
Decode = Callable[[bytes], Any]
# Gives a file's pixels or samples, on the processor's thread.
Load = Callable[[], Any]


class Decoder:
    """One medium's way of decoding. Its sandbox starts with the first file."""

    def __init__(
        self, decode: Decode, limits: SandboxLimits, *, allows_torch: bool = False, is_on_gpu: bool = False
    ) -> None:
        self._decode = decode
        self._sandbox = Sandbox(_Worker, decode, limits=limits, allows_torch=allows_torch, lazy=True)
        # Frames on the GPU can't leave their process, and vLLM sets memory aside for only this one.
        self._is_on_gpu = is_on_gpu
        # An item holds one until it has been processed, so these bound the decoded items in memory too.
        self.slots = self._sandbox.slots

    async def decode(self, file: MediaFile) -> Load:
        """For a holder of one of `slots`. Raises `MediaError` if the file is at fault, or else a 503."""
        if self._is_on_gpu:
            return partial(self._decode, file.data)
        try:
            decoded = await self._sandbox.run("decode", file.data)
        except Overrun:
            raise too_large("takes too much time or memory to decode.") from None
        if isinstance(decoded, MediaError):
            raise MediaError(decoded.complaint, decoded.reason)
        return lambda: decoded


class _Worker:
    def __init__(self, decode: Decode) -> None:
        self._decode = decode
        Image.init()  # Otherwise each job would import Pillow's formats.

    def decode(self, data: bytes) -> Any:
        try:
            return self._decode(data)
        except MediaError as error:
            return error
