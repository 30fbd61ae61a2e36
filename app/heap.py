"""Gives freed memory back to the system."""

import ctypes


def trim_heap() -> None:
    """Return the heap's free pages to the system.

    Loading a tokenizer frees more than it keeps, in holes that glibc would hold on to for ever.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
