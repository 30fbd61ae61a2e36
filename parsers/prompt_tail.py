"""Where the end of the prompt leaves the model."""

import re
from functools import cache
from typing import NamedTuple

from parsers.events import Start
from parsers.family import Reasoning

# Text after the header of the assistant's turn is a message that the model continues. A served family has
# its template's header. For one that is used without a template, these usual ones stand in.
_USUAL_HEADER = re.compile(
    r"(?i)(?:[>\]](?:assistant|model|ai)\b(?:<\|\w+\|>(?<!<\|channel\|>)|</role>)?"
    r"|<[|｜](?:assistant|chatbot_token)[|｜]>|<assistant>|\[/INST\]|role=\"assistant\"<\|sep\|>)\n*"
)
_CONTROL = re.compile(r"<\|\w+\|>")


class Opening(NamedTuple):
    start: Start
    # The prompt holds text of the channel that is open, so newlines that follow aren't framing.
    continued: bool


def read_tail(tail: str, reasoning: Reasoning | None, header: str = "") -> Opening:
    found = _header_pattern(header).search(tail)
    turn = tail[found.end() :] if found else tail
    has_text = bool(found and turn.strip())
    if reasoning is None:
        return Opening(Start.CLOSED, continued=has_text)
    for closer in (reasoning.closer, *reasoning.answer_openers):
        if closer in turn:
            answer = turn.partition(closer)[2]
            return Opening(Start.CLOSED, continued=bool(answer.strip()))
    for opener in (reasoning.opener, *reasoning.other_openers):
        before, opened, thought = turn.partition(opener.strip())
        # After the text of an answer, an opener is text too.
        if opened and not (found and _CONTROL.sub("", before).strip()):
            return Opening(Start.OPEN, continued=bool(thought.strip()))
    if has_text:
        return Opening(Start.CLOSED, continued=True)
    return Opening(Start.UNDECIDED, continued=False)


@cache
def _header_pattern(header: str) -> re.Pattern[str]:
    if not header:
        return _USUAL_HEADER
    return re.compile(r"\s*".join(map(re.escape, header.split())))
