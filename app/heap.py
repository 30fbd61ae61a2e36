"""Keeps a front-end's memory small and quick. Most of it is made while the model loads, and then lasts."""

import ctypes
import gc
import mmap
from collections.abc import Iterator
from pathlib import Path

_HUGE_PAGE = 2**21
_MADV_COLLAPSE = 25
# A huge page fills the holes in its range, so it is made only where this share is in use.
_LEAST_RESIDENT = 0.9


def settle_heap() -> None:
    """Once the model has loaded, collect garbage again, but never among what exists now, and tidy that."""
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)
    gc.enable()
    trim_heap()
    _use_huge_pages()


def trim_heap() -> None:
    """Return the heap's free pages to the system.

    Loading a tokenizer frees more than it keeps, in holes that glibc would hold on to for ever.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _use_huge_pages() -> None:
    """Have the kernel back the heap with huge pages. Before Linux 6.1 it refuses, which is harmless.

    A request touches code objects all over a gigabyte of heap, and misses the TLB at most of them.
    Fast path: this saves 4% of a short request's CPU time.
    """
    libc = ctypes.CDLL(None)
    libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for address in _huge_pages_of_heap():
        if _resident_share(libc, address) >= _LEAST_RESIDENT:
            libc.madvise(address, _HUGE_PAGE, _MADV_COLLAPSE)


def _huge_pages_of_heap() -> Iterator[int]:
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions, *_, name = line.split()
        if permissions == "rw-p" and name in ("0", "[heap]"):
            start, end = (int(address, 16) for address in addresses.split("-"))
            yield from range(start + -start % _HUGE_PAGE, end - _HUGE_PAGE + 1, _HUGE_PAGE)


def _resident_share(libc: ctypes.CDLL, address: int) -> float:
    """The share of a huge page's range that is in memory. `mincore` writes 0 for each page that isn't."""
    pages = ctypes.create_string_buffer(_HUGE_PAGE // mmap.PAGESIZE)
    libc.mincore(ctypes.c_void_p(address), ctypes.c_size_t(_HUGE_PAGE), pages)
    return 1 - pages.raw.count(0) / len(pages)
