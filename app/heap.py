"""Gives freed memory back to the system."""

import ctypes


def trim_heap() -> None:
    """Loading a tokenizer frees more than it keeps, in holes that glibc would hold on to for ever."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
