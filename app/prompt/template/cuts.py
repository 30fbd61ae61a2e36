"""Find the markers at which a template cuts a message, or for which it refuses one.

The candidates are the strings that the template searches for. A text is made of all of them, between rare
words, and is put in each place of a small conversation. If a piece goes missing, all candidates are hidden
and then shown again one by one. Those that can't be shown are the cuts. This also finds two markers that only
cut together.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from app.prompt.messages import HistoryCall, Message
from app.prompt.tokens.control_tokens import hide

_PLACES = ("system", "user", "assistant", "tool", "reasoning")
_WORD = "quoin"
_CALL = HistoryCall("moor", {"berth": "jetty"}, "call_0")

# Gives the prompt for some messages, or "" when the template refuses them.
RenderHistory = Callable[[list[Message]], str]


def find_cuts(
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
        prompt = render(_conversation(place, hide(text, hidden)))
        return sum(map(prompt.count, pieces))

    cuts = {place: _cuts_in(markers, partial(pieces_shown, place)) for place in _PLACES}
    return {place: found for place, found in cuts.items() if found}


def _cuts_in(markers: list[str], pieces_shown: Callable[[Sequence[str]], int]) -> list[str]:
    most = pieces_shown(markers)
    if pieces_shown(()) >= most:
        return []
    hidden = markers
    for marker in markers:
        others = [each for each in hidden if each != marker]
        if pieces_shown(others) >= most:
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
