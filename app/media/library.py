"""A front-end's media: read an item's bytes, hash them, and have them processed unless they have been.

An agent sends all its screenshots again on every turn. For one that is known, at most its base64 is decoded
and its bytes are hashed.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from typing import Protocol, TypeVar

from blake3 import blake3
from cachetools import LRUCache

from app.cache import SizedCache
from app.media.items import MediaError, MediaFile, Medium, ProcessedMedia
from app.media.sources import Count, Sources
from app.settings import Settings
from app.work import in_thread

Result = TypeVar("Result")

# What an entry counts as beyond its tensors. It also bounds the number of failures that are remembered.
_ENTRY_BYTES = 2**16
_RESENT_BYTES = 64 * 2**20


class Processor(Protocol):
    """The model's own processor."""

    @property
    def identity(self) -> bytes:
        """Stands for the model and its options."""

    @property
    def cache_bytes(self) -> int: ...

    def process(self, file: MediaFile) -> ProcessedMedia:
        """Raises `MediaError`."""


class _ResentFiles:
    """The files of data URLs, by the identity of the string, which the requests of one conversation share.

    Hashing a string would take as long as decoding it. An entry holds its string, so no other gets that id.

    Fast path: this saves 5% of the CPU time of a turn that resends ten screenshots.
    """

    def __init__(self) -> None:
        self._entries = SizedCache[tuple[str, MediaFile]](_RESENT_BYTES, largest_share=1 / 4)

    def get(self, medium: Medium, source: str, scope: str) -> MediaFile | None:
        entry = self._entries.get((medium, id(source), scope))
        return entry[1] if entry else None

    def put(self, source: str, scope: str, file: MediaFile) -> None:
        size = _ENTRY_BYTES + len(source) + len(scope) + len(file.data)
        self._entries.put((file.medium, id(source), scope), (source, file), size)


class MediaLibrary:
    """It outlives the engine."""

    def __init__(self, processor: Processor, settings: Settings) -> None:
        self._processor = processor
        self._sources = Sources(settings)
        # vLLM's processors must not run twice at once. It also means that only one item is ever decoded.
        self._thread = ThreadPoolExecutor(1, "media")
        self._cache = LRUCache[str, ProcessedMedia | MediaError](processor.cache_bytes, getsizeof=_size)
        self._lock = Lock()
        self._resent = _ResentFiles()

    async def read(
        self, items: Sequence[tuple[Medium, str]], scope: str, count: Count
    ) -> list[MediaFile | MediaError]:
        """The file of each medium and source. Equal files of different `scope` share nothing."""
        known = [self._resent.get(medium, source, scope) for medium, source in items]
        if all(known):
            return list(filter(None, known))
        fetched = await self._sources.fetch([source for _, source in items], count)

        def file_of(medium: Medium, source: str) -> MediaFile | MediaError:
            is_fetched = bool(fetched) and source in fetched
            try:
                data = fetched[source] if is_fetched else self._sources.decode(source)
            except MediaError as error:
                return error
            if isinstance(data, MediaError):
                return data
            hasher = blake3(self._processor.identity + f"{medium} {scope}\n".encode())
            file = MediaFile(medium, data, hasher.update(data).hexdigest())
            if not is_fetched:  # What a URL points to may change.
                self._resent.put(source, scope, file)
            return file

        pairs = zip(known, items, strict=True)
        return await in_thread(lambda: [file or file_of(*item) for file, item in pairs])

    async def processed(self, file: MediaFile) -> ProcessedMedia | MediaError:
        """Each item waits its own turn, so a request with many doesn't hold up one with few."""
        return self._cached(file) or await self.on_thread(lambda: self._process(file))

    async def on_thread(self, work: Callable[[], Result]) -> Result:
        """For all work that uses the processor."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _cached(self, file: MediaFile) -> ProcessedMedia | MediaError | None:
        with self._lock:
            return self._cache.get(file.digest)

    def _process(self, file: MediaFile) -> ProcessedMedia | MediaError:
        if known := self._cached(file):  # Another request has brought it meanwhile.
            return known
        result: ProcessedMedia | MediaError
        try:
            result = self._processor.process(file)
        except MediaError as error:
            result = MediaError(error.complaint, error.reason)  # The traceback would keep the file.
        if _size(result) <= self._cache.maxsize:
            with self._lock:
                self._cache[file.digest] = result
        return result


def _size(entry: ProcessedMedia | MediaError) -> int:
    if isinstance(entry, MediaError):
        return _ENTRY_BYTES
    return _ENTRY_BYTES + entry.tensor_bytes
