"""Turns the engine's logprob rows into entries, aligned with the text. No I/O, no vLLM, no HTTP."""

from logprobs.alignment import Aligner
from logprobs.entries import (
    MAX_NARROW,
    Entry,
    PackedEntries,
    Rows,
    read_listed_rows,
    read_prompt_rows,
    read_rows,
)
from logprobs.token_text import TokenText

__all__ = [
    "MAX_NARROW",
    "Aligner",
    "Entry",
    "PackedEntries",
    "Rows",
    "TokenText",
    "read_listed_rows",
    "read_prompt_rows",
    "read_rows",
]
