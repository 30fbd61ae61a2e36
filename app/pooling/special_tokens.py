"""The special tokens that a tokenizer puts around a text, or around a pair of texts.

They are found once, from what the tokenizer makes of a sample. Texts can then be tokenized and cut by
themselves, so a query is tokenized once for all its documents, and a cut never takes a special token away.
"""

from dataclasses import dataclass, field
from typing import Any

from app.errors import StartupError


@dataclass(frozen=True)
class SpecialTokens:
    """As in `[CLS] first [SEP] second [SEP]`. Around a single text, none are `between`."""

    before: list[int] = field(default_factory=list)
    between: list[int] = field(default_factory=list)
    after: list[int] = field(default_factory=list)
    # How many of those between still have the first text's token type. None if there is only one type.
    first_type_between: int | None = None

    @property
    def count(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def around(self, first: list[int], second: list[int] | None = None) -> list[int]:
        return [*self.before, *first, *self.between, *(second or ()), *self.after]

    def second_segment(self, first: list[int], second: list[int]) -> tuple[int, int] | None:
        """The positions in `around` that have token type 1."""
        if self.first_type_between is None:
            return None
        return len(self.before) + len(first) + self.first_type_between, self.count + len(first) + len(second)

    def left_out(self) -> "SpecialTokens":
        """For a request that wants none. The second text keeps its token type."""
        return SpecialTokens(first_type_between=None if self.first_type_between is None else 0)


def around_text(tokenizer: Any) -> SpecialTokens:
    before, after = _split(tokenizer.encode("a", add_special_tokens=True), _plain(tokenizer, "a"))
    return SpecialTokens(before, after=after)


def around_pair(tokenizer: Any, has_token_types: bool) -> SpecialTokens:
    first = _plain(tokenizer, "a")
    sample = tokenizer(text="a", text_pair="b")
    before, rest = _split(sample["input_ids"], first)
    between, after = _split(rest, _plain(tokenizer, "b"))
    types = sample.get("token_type_ids") or []
    if not has_token_types or 1 not in types:
        return SpecialTokens(before, between, after)
    return SpecialTokens(before, between, after, types.index(1) - len(before) - len(first))


def _plain(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False)


def _split(ids: list[int], part: list[int]) -> tuple[list[int], list[int]]:
    """The ids before `part`, and those after it."""
    for start in range(len(ids)):
        if ids[start : start + len(part)] == part:
            return ids[:start], ids[start + len(part) :]
    raise StartupError("This tokenizer changes a text when it adds special tokens, which is not supported.")
