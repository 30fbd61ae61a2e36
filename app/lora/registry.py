"""Which adapters are loaded, kept in a folder so that every front-end sees a change at once.

    index.json   the loaded adapters by name, and the next id. It is replaced whole, so reading needs no lock
    7/           the folder of the adapter with that id, with a copy of its files

The whole folder is locked while the index is changed, or an adapter's folder is made or removed.

An adapter that has been unloaded may still have requests in any front-end: running, queued, or waiting for a
restart. Its files must stay until the last has gone. So a `LoraAdapter` from this registry carries a lease, a
shared lock on its folder that lasts for as long as anything refers to the object. `sweep` removes only the
folders that the index doesn't name and that it can lock alone.
"""

import contextlib
import fcntl
import os
import shutil
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from app.engine.engine_request import LoraAdapter


class _Index(msgspec.Struct):
    next_id: int = 1
    adapters: dict[str, LoraAdapter] = {}


class Registry:
    """`listed` and `find` are quick. The other methods may block, and are for a thread."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._index_file = folder / "index.json"
        # The index as it was last read, and the status of its file then.
        self._cached: tuple[object, _Index] = (None, _Index())
        self._leased: weakref.WeakValueDictionary[int, LoraAdapter] = weakref.WeakValueDictionary()

    def listed(self) -> dict[str, LoraAdapter]:
        """By name, and without leases: these are not for requests."""
        try:
            status = self._index_file.stat()
            version = (status.st_ino, status.st_mtime_ns, status.st_size)
            if version != self._cached[0]:
                self._cached = (version, self._read())
        except FileNotFoundError:
            pass  # Nothing has been loaded yet.
        return self._cached[1].adapters

    def find(self, name: str) -> LoraAdapter | None:
        listed = self.listed().get(name)
        if listed is None:
            return None
        adapter = self._leased.get(listed.id)
        if adapter is None:
            adapter = replace(listed)
            # Without a lease its folder is gone or going, which `LoraAdapter.check_files` will say.
            with contextlib.suppress(OSError):
                self._attach_lease(adapter, self._take_lease(listed.id))
        return adapter

    def stage(self, fill: Callable[[int, Path], LoraAdapter]) -> LoraAdapter:
        """Give `fill` a new id and an empty folder. The result is leased, and not yet listed."""
        with self._changing() as index:
            number = index.next_id
            index.next_id += 1
            folder = self.folder / str(number)
            folder.mkdir()
            lease = self._take_lease(number)
        try:
            adapter = fill(number, folder)
        except BaseException:
            os.close(lease)
            raise
        self._attach_lease(adapter, lease)
        return adapter

    def add(self, adapter: LoraAdapter, *, may_replace: bool) -> bool:
        """Returns false, and changes nothing, if the name is taken."""
        with self._changing() as index:
            if adapter.name in index.adapters and not may_replace:
                return False
            index.adapters[adapter.name] = adapter
        return True

    def remove(self, name: str) -> bool:
        """Returns whether there was such an adapter."""
        with self._changing() as index:
            return index.adapters.pop(name, None) is not None

    def sweep(self) -> None:
        with self._changing() as index:
            loaded = {str(adapter.id) for adapter in index.adapters.values()}
            for folder in self.folder.iterdir():
                if folder.is_dir() and folder.name not in loaded:
                    with contextlib.suppress(BlockingIOError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                        shutil.rmtree(folder)

    def _read(self) -> _Index:
        return msgspec.json.decode(self._index_file.read_bytes(), type=_Index)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[_Index]:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        with _locked(self.folder, fcntl.LOCK_EX):
            index = self._read() if self._index_file.exists() else _Index()
            yield index
            draft = self.folder / "index.new"
            draft.write_bytes(msgspec.json.encode(index))
            # A file system's own clock is too coarse to tell two quick changes apart.
            now = time.time_ns()
            os.utime(draft, ns=(now, now))
            draft.replace(self._index_file)

    def _take_lease(self, number: int) -> int:
        return _lock(self.folder / str(number), fcntl.LOCK_SH | fcntl.LOCK_NB)

    def _attach_lease(self, adapter: LoraAdapter, lease: int) -> None:
        weakref.finalize(adapter, os.close, lease)
        self._leased[adapter.id] = adapter


def _lock(folder: Path, operation: int) -> int:
    """Returns a descriptor. The lock lasts until that is closed."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


@contextlib.contextmanager
def _locked(folder: Path, operation: int) -> Iterator[None]:
    descriptor = _lock(folder, operation)
    try:
        yield
    finally:
        os.close(descriptor)
