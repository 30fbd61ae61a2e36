"""Logprobs in the columns of the completions API."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from msgspec import Raw

from app.api.replies.chunks import prompt_logprobs
from app.api.replies.encoders import LongList, encode
from app.json_types import JsonObject
from logprobs import Entry, TokenText


@dataclass(slots=True)
class Columns:
    tokens: list[str] = field(default_factory=list)
    token_logprobs: list[float | None] = field(default_factory=list)
    top_logprobs: list[Raw | None] = field(default_factory=list)
    text_offset: list[int] = field(default_factory=list)

    def add(self, token_text: TokenText, token_id: int, entry: Entry | None, offset: int, top: int) -> None:
        self.tokens.append(token_text.label(token_id))
        self.token_logprobs.append(entry.logprob if entry else None)
        self.top_logprobs.append(_alternatives(token_text, entry, top) if entry else None)
        self.text_offset.append(offset)

    def extended(self, token_text: TokenText, entries: Iterable[Entry], start: int, top: int) -> JsonObject:
        """The columns with `entries` after them, whose text begins at `start`. Each reads `entries` anew."""
        added: dict[str, Iterable[Any]] = {
            "tokens": (token_text.label(entry.token_id) for entry in entries),
            "token_logprobs": (entry.logprob for entry in entries),
            "top_logprobs": (_alternatives(token_text, entry, top) for entry in entries),
            "text_offset": (start + entry.offset for entry in entries),
        }
        return {name: LongList(chain(getattr(self, name), more)) for name, more in added.items()}


@dataclass(frozen=True, slots=True)
class PromptScores:
    echoed: Columns
    by_id: Raw | None


def write_scores(
    echoed_top: int | None,
    by_id_top: int | None,
    token_text: TokenText,
    tokens: list[int],
    entries: list[Entry | None],
    text: str,
) -> PromptScores:
    echoed = Columns()
    if echoed_top is not None:
        for token_id, entry, offset in zip(tokens, entries, token_text.offsets(tokens, text), strict=True):
            echoed.add(token_text, token_id, entry, offset, echoed_top)
    return PromptScores(
        echoed, None if by_id_top is None else prompt_logprobs(token_text, entries, by_id_top)
    )


def _alternatives(token_text: TokenText, entry: Entry, top: int) -> Raw:
    """The `top` likeliest tokens and, as in OpenAI's API, the token itself."""
    alternatives: dict[str, float] = {}
    for token_id, logprob in zip(entry.top_ids[:top], entry.top_logprobs, strict=False):
        alternatives.setdefault(token_text.label(token_id), logprob)
    alternatives.setdefault(token_text.label(entry.token_id), entry.logprob)
    return Raw(encode(alternatives))
