"""Tokenize a long text in windows, and get the ids that the whole text would get.

A tokenizer takes up to 400 bytes of memory for each byte that it is given, and can't be stopped in a call.
But a text can't be cut just anywhere: a token may span the cut, and a text's start may be treated in a way of
its own. Nor need there be a space to cut at. So windows overlap, and are joined only where they agree:

    window    ... the| tide| is| high| at| no
    overlap             de| is| high| at| no      shares its end with the window
    next                de| is| high| at| noon    shares its start with the overlap

All three have ` is` at the same place, so the ids before it are the window's, and the others the next one's.
With BPE that is exact even inside a word: ids are a text's encoding just if each two neighbours are the
encoding of theirs. A run such as `aaaa` is in step only from some starts, so several are tried.
"""

from collections.abc import Callable, Iterator

from app.prompt.prompt_limits import PromptError
from app.work import checkpoint

# In characters. A window that can't be joined to the next one is doubled.
WINDOW = 2**15
_MAX_WINDOW = 2**18
_OVERLAPS_PER_WINDOW = 32

# The ids of a text. The flag says whether it is the start of the whole.
Encode = Callable[[str, bool], list[int]]


def encode_in_windows(text: str, encode: Encode, *, strips: bool = False) -> Iterator[list[int]]:
    """The text's ids, piece by piece. With `strips`, a later token may swallow any run of white space."""
    start, size, used = 0, WINDOW, 0
    ids = encode(text[:size], True)
    while (end := start + size) < len(text):
        checkpoint()
        overlap = size // _OVERLAPS_PER_WINDOW
        may_join = not (strips and text[end - overlap : end - overlap // 2].isspace())
        if may_join and (joint := _joint(text, end, overlap, ids[used:], encode)):
            start, own, ids, used = joint
            size = WINDOW
            yield own
            continue
        joined = ids[: used + 1] if start else []
        if size < _MAX_WINDOW:
            ids = encode(text[start : end + size], start == 0)
        # A longer window must still agree with the one before it.
        if size >= _MAX_WINDOW or ids[: len(joined)] != joined:
            raise PromptError("The prompt has a run of characters that is too long for the tokenizer.")
        size *= 2
    yield ids[used:]


def _joint(
    text: str, end: int, overlap: int, ids: list[int], encode: Encode
) -> tuple[int, list[int], list[int], int] | None:
    """Find where a window that reaches to `end`, and has these `ids`, can be joined to the next.

    Gives where the next window starts, this one's ids up to the joint, the next one's ids, and how many of
    those come before the joint.
    """
    for start in range(end - overlap, end - overlap * 5 // 4, -1):
        checkpoint()
        overlap_ids = encode(text[start:end], False)
        # The tokenizer may drop these characters, and leave only what it puts before any text.
        if len(overlap_ids) < 2 and overlap_ids in ([], encode(text[start], False)):
            return None
        # Its first ids may be out of step, and its last ones may change with the text that follows.
        first = (len(overlap_ids) + 1) // 3
        last = max(first + 1, len(overlap_ids) - first)
        shared = overlap_ids[first:]
        if ids[-len(shared) :] == shared:
            following = encode(text[start : start + WINDOW], False)
            if following[:last] != overlap_ids[:last]:
                return None
            return start, ids[: -len(shared)], following, first
    return None
