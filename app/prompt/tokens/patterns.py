"""Finding any of a tokenizer's special tokens in a text."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from os.path import commonprefix

from app.work import checkpoint

# The characters that one call may search: 5 ms at worst.
SLICE = 2**17
_NOTHING = "(?!)"


def any_of(words: Iterable[str]) -> str:
    """A regular expression for the longest of `words` that matches.

    Python tries the branches of `a|b|c` one by one, and a tokenizer may have a thousand special tokens. So
    words share their common beginnings, as in a trie: `<a>`, `<ab>` and `<c>` give `<(?:a(?:>|b>)|c>)`.

    Fast path: with 1,000 special tokens this saves 1.05 ms of the 6.5 ms of an agent's request that is read
    anew (16%).
    """
    ordered = sorted(set(words))
    if not ordered:
        return _NOTHING
    stem = commonprefix(ordered)  # noqa: RUF071
    rests = [word.removeprefix(stem) for word in ordered if word != stem]
    if not rests:
        return re.escape(stem)
    branches = "|".join(any_of(group) for _, group in groupby(rests, key=lambda rest: rest[0]))
    pattern = f"{re.escape(stem)}(?:{branches})"
    if stem in ordered:
        return pattern + "?"
    return pattern


def matches(pattern: re.Pattern[str], text: str, reach: int) -> Iterator[re.Match[str]]:
    """As `pattern.finditer`, for a pattern that reads at most `reach` characters from where it matches.

    A search keeps the interpreter's lock, so a long text is searched in slices.
    """
    start = 0
    while start < len(text):
        checkpoint()
        end = start + SLICE
        found = pattern.finditer(text, start, end + reach)
        start = end
        for match in found:
            if match.start() >= end:
                break
            start = max(end, match.end())
            yield match
