"""Keep a template from cutting a message at a marker that the message only quotes.

The candidates are the strings that the template searches for. A text is made of all of them, between rare
words, and is put in each place of a small conversation. If a piece goes missing, all candidates are hidden
and then shown again one by one. Those that can't be shown are the cuts. This also finds two markers that only
cut together.

Many templates take past reasoning out of an answer with `content.split("</think>")[-1]`. An answer that
merely mentions the tag then loses all that came before it. Others refuse a text that holds some marker. Such
a marker is masked as a control token is, so the template doesn't find it, and it is unmasked in the prompt.

An answer that begins with the reasoning's opener does hold reasoning. That block is left to the template.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from app.prompt.chat_messages import HistoryCall, Message, TextPart, text_of
from app.prompt.tokens.escaping import escape_markers
from parsers import Family
from parsers.family import Reasoning

_PLACES = ("system", "user", "assistant", "tool", "reasoning")
_WORD = "quoin"
_CALL = HistoryCall("moor", {"berth": "jetty"}, "call_0")

# Gives the prompt for some messages, or "" when the template refuses them.
RenderHistory = Callable[[list[Message]], str]


def find_cut_markers(
    candidates: Iterable[str], erased: Sequence[str], render: RenderHistory
) -> dict[str, list[str]]:
    """`erased` are the strings that the template takes out on purpose, such as a switch for thinking."""
    # A mask is made of digits, so it can't hide a marker that begins with one.
    markers = [marker for marker in dict.fromkeys(candidates) if marker.strip() and not marker[0].isdigit()]
    # Twice over, so that each marker stands both before and after each other one.
    text = " ".join([_WORD, *(f"{marker} {_WORD}" for marker in markers * 2)])
    kept = [marker for marker in markers if not any(each in marker for each in erased)]
    pieces = [_WORD, *(f" {marker} {_WORD}" for marker in kept)]

    def pieces_shown(place: str, hidden: Sequence[str]) -> int:
        prompt = render(_conversation(place, escape_markers(text, hidden)))
        return sum(map(prompt.count, pieces))

    cut_markers = {place: _cutting(markers, partial(pieces_shown, place)) for place in _PLACES}
    return {place: found for place, found in cut_markers.items() if found}


def _cutting(markers: list[str], pieces_shown: Callable[[Sequence[str]], int]) -> list[str]:
    max_shown = pieces_shown(markers)
    if pieces_shown(()) >= max_shown:
        return []
    hidden = markers
    for marker in markers:
        others = [each for each in hidden if each != marker]
        if pieces_shown(others) >= max_shown:
            hidden = others
    return hidden


def _conversation(place: str, text: str) -> list[Message]:
    said = dict.fromkeys(_PLACES, "zarf") | {place: text}
    question = Message("user", said["user"])
    result = Message("tool", said["tool"], call_id=_CALL.id)
    step = [Message("assistant", said["assistant"], tool_calls=[_CALL]), result]
    reasoned_step = [Message("assistant", None, said["reasoning"], tool_calls=[_CALL]), result]
    answer = Message("assistant", said["assistant"])
    earlier = [Message("system", said["system"]), question, answer, question, *step, answer]
    return [*earlier, question, *step, *reasoned_step]


# The markers at which a template loses text: in the content of each role, and under "reasoning".
CutMarkers = Mapping[str, Sequence[str]]


def escape_cut_markers(messages: list[Message], cut_markers: CutMarkers, family: Family) -> list[Message]:
    if not cut_markers:
        return messages
    block = family.reasoning or Reasoning()
    return [_escaped_message(message, cut_markers, block) for message in messages]


def _escaped_message(message: Message, cut_markers: CutMarkers, block: Reasoning) -> Message:
    if message.reasoning and "reasoning" in cut_markers:
        message = replace(message, reasoning=escape_markers(message.reasoning, cut_markers["reasoning"]))
    markers = cut_markers.get(message.role)
    if not markers or not message.content:
        return message
    said = text_of(message.content)
    if not any(marker in said for marker in markers):
        return message
    if isinstance(message.content, str):
        return replace(message, content=_first_text(message.content, message, markers, block))
    first, *later = [part.text for part in message.content]
    texts = [_first_text(first, message, markers, block), *(escape_markers(text, markers) for text in later)]
    return replace(message, content=[TextPart(text) for text in texts])


def _first_text(text: str, message: Message, markers: Sequence[str], block: Reasoning) -> str:
    opener, closer = block.opener.strip(), block.closer.strip()
    if message.role == "assistant" and opener and text.lstrip().startswith(opener):
        reasoning, closed, answer = text.partition(closer)
        if closed:
            return reasoning + closer + escape_markers(answer, markers)
    return escape_markers(text, markers)
