"""Keeps a front-end's memory cheap to use. Nearly all of it is made while the model loads, and then lasts."""

import ctypes
import gc
from pathlib import Path

_HUGE_PAGE = 2**21
_MADV_COLLAPSE = 25


def begin_loading() -> None:
    gc.disable()


def finish_loading() -> None:
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)
    gc.enable()
    _use_huge_pages()


def _use_huge_pages() -> None:
    """A request touches code objects all over a gigabyte of heap, and misses the TLB at most of them.

    Kernels before Linux 6.1 refuse the call, which is harmless.
    """
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions, *_, name = line.split()
        if permissions == "rw-p" and name in ("0", "[heap]"):
            start, end = (int(address, 16) for address in addresses.split("-"))
            for page in range(start + -start % _HUGE_PAGE, end - _HUGE_PAGE + 1, _HUGE_PAGE):
                madvise(page, _HUGE_PAGE, _MADV_COLLAPSE)
