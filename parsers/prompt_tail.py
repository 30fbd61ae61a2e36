"""Where the end of the prompt leaves the model."""

import re
from functools import lru_cache
from typing import NamedTuple

from parsers.events import Start
from parsers.family import Reasoning

# How templates begin the assistant's turn. Text after this is a message that the model continues.
_HEADER = re.compile(
    r"(?i)(?:[>\]](?:assistant|model|ai)\b(?:<\|\w+\|>(?<!<\|channel\|>)|</role>)?"
    r"|<[|｜](?:assistant|chatbot_token)[|｜]>|<assistant>|\[/INST\]|role=\"assistant\"<\|sep\|>)\n*"
)
_CONTROL = re.compile(r"<\|\w+\|>")
# A template has only a few generation prompts. Longer tails hold a message that is being continued.
_LONGEST_CACHED = 128


class Opening(NamedTuple):
    start: Start
    # The prompt holds text of the channel that is open, so newlines that follow aren't framing.
    continued: bool


def read_tail(tail: str, reasoning: Reasoning | None) -> Opening:
    closers = (reasoning.closer, *reasoning.answer_openers) if reasoning else ()
    read = _read if len(tail) > _LONGEST_CACHED else _read_cached
    return read(tail, reasoning.opener if reasoning else None, closers)


def _read(tail: str, opener: str | None, closers: tuple[str, ...]) -> Opening:
    header = _HEADER.search(tail)
    turn = tail[header.end() :] if header else tail
    if opener is None:
        return Opening(Start.CLOSED, bool(header and turn.strip()))
    closer = next((text for text in closers if text in turn), None)
    if closer:
        return Opening(Start.CLOSED, bool(turn.partition(closer)[2].strip()))
    before, opened, thought = turn.partition(opener.rstrip("\n"))
    if opened and not (header and _CONTROL.sub("", before).strip()):
        return Opening(Start.OPEN, bool(thought.strip()))
    return Opening(Start.CLOSED, True) if header and turn.strip() else Opening(Start.UNDECIDED, False)


_read_cached = lru_cache(64)(_read)
