"""Digests by which a history is recognised, whatever protocol carries it and however its client writes it.

A *turn* is a run of the assistant's messages. Its *place* is a digest of its text and calls, and of all that
comes before it, so an edit changes the place of every later turn too. Branches from one prompt may have the
same place, as when they differ only in their reasoning. They are told apart by *clues*, which a client may
leave out: the reasoning, the ids of the calls, and the id of the last output item.

Stores keep these digests, so docs/store.md describes them.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import msgspec

from app.json_types import JsonObject
from app.prompt import Conversation, HistoryCall, MediaPart, Message, Tool, text_of
from app.prompt.history.adapt import tool_dict
from app.prompt.history.loaded_tools import place_tools
from app.prompt.history.normalize import RESULTS_KEY
from app.rollouts.sampled_turns import CLUE_BYTES, HistoryQuery
from app.work import checkpoint

# Clients move it to their newest message.
_CACHE_MARK = "cache_control"
# What Claude Code takes out of a call before it runs it and sends it back, by the tool and the argument: a
# change to the folder that it is in, and white space at the ends of lines.
_LINE_ENDS = re.compile(r"(?<![^\S\n])[^\S\n]++$", re.MULTILINE)
_TIDIED = {
    ("Bash", "command"): re.compile(r"\A(?:cd /[^&\n]* && )+"),
    ("Write", "content"): _LINE_ENDS,
    ("Edit", "new_string"): _LINE_ENDS,
}
# The characters that one call into C may get.
_SLICE = 2**20


class Fingerprint:
    """The places and clues of one history's turns. `setting` is all else that its prompts depend on."""

    def __init__(self, conversation: Conversation, setting: object) -> None:
        # For each turn: the positions of its messages, its place and its clues.
        self.spans: list[range] = []
        self.places: list[str] = []
        self.clues: list[bytes] = []
        self._tools = {tool.name: tool for tool in conversation.tools}
        top = list(map(tool_dict, place_tools(conversation).tools))
        # Of all but the messages of a final turn, which a reply adds to.
        self._digest = digest_of(setting, top, conversation.template_kwargs, conversation.documents)
        self._final_turn: Sequence[Message] = ()
        end = 0
        for is_turn, run in groupby(conversation.messages, key=lambda message: message.role == "assistant"):
            messages = list(run)
            start, end = end, end + len(messages)
            if is_turn:
                self._add_turn(messages, range(start, end))
            else:
                self._add_others(messages)

    def query(self, item_ids: Iterable[str], *, continues: bool) -> HistoryQuery:
        """What finds the latest of these turns that was sampled. `item_ids` are all that the request has."""
        return HistoryQuery(self.places, b"".join(self.clues), b"".join(map(_clue, item_ids)), continues)

    def with_reply(self, reply: Message, item_id: str, known_clues: bytes) -> tuple[str, bytes]:
        """The place that `reply` will have in the next history, and the clues of all turns up to it.

        `known_clues` are those of the turns whose sampled tokens the prompt had. They lack nothing.
        """
        turn = [*self._final_turn, reply]
        earlier = b"".join(self.clues[:-1] if self._final_turn else self.clues)
        known_clues = known_clues[: len(earlier)]
        return self._place(turn), known_clues + earlier[len(known_clues) :] + _clues(turn, item_id)

    def _add_turn(self, messages: list[Message], span: range) -> None:
        self.spans.append(span)
        self.places.append(self._place(messages))
        self.clues.append(_clues(messages, ""))
        self._final_turn = messages

    def _add_others(self, messages: list[Message]) -> None:
        if turn := self._final_turn:
            results = [(message.extra or {}).get(RESULTS_KEY) for message in turn]
            self._digest, self._final_turn = digest_of(self.places[-1], list(filter(None, results))), ()
        for message in messages:
            checkpoint()
            parts = message.content if isinstance(message.content, list) else ()
            sources = [digest_of(part.source) for part in parts if isinstance(part, MediaPart)]
            extra = {key: value for key, value in (message.extra or {}).items() if key != _CACHE_MARK}
            loaded: list[Tool | None] = [
                self._tools.get(each) if isinstance(each, str) else each for each in message.loaded_tools
            ]
            said = (
                text_of(message.content),
                sources,
                message.reasoning,
                [*map(tool_dict, filter(None, loaded))],
            )
            self._digest = digest_of(self._digest, message.role, message.name, message.call_id, extra, *said)

    def _place(self, turn: Sequence[Message]) -> str:
        checkpoint()
        text = "".join(_texts(turn)).strip()
        calls = [
            (call.name, _arguments(call, self._tools.get(call.name)))
            for message in turn
            for call in message.tool_calls
        ]
        return digest_of(self._digest, text, calls, any(message.is_cleared for message in turn))


def digest_of(*values: object) -> str:
    """A digest of JSON values, in which the order of keys doesn't count."""
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:32]


def _texts(turn: Sequence[Message]) -> Iterable[str]:
    """A turn's texts. One protocol gives a reply's as one, and another as a block between each two calls."""
    for message in turn:
        if isinstance(message.content, list):
            yield from (part.text for part in message.content)
        elif message.content:
            yield message.content


def _arguments(call: HistoryCall, tool: Tool | None) -> JsonObject:
    """A call's arguments without what agents change by themselves. Some fill in the defaults."""
    properties = (tool.parameters or {}).get("properties") if tool else None
    schemas = properties if isinstance(properties, dict) else {}
    kept = {}
    for name, value in _as_any_client_writes(call.arguments).items():
        if (tidied := _TIDIED.get((call.name, name))) and isinstance(value, str) and len(value) <= _SLICE:
            kept[name] = tidied.sub("", value)
        elif not _is_default(value, schemas.get(name)):
            kept[name] = value
    return kept


def _is_default(value: Any, schema: Any) -> bool:
    if not isinstance(schema, dict) or "default" not in schema:
        return False
    return digest_of(value) == digest_of(_as_any_client_writes(schema["default"]))  # For Python, 0 is False.


def _as_any_client_writes(value: Any) -> Any:
    """The value with each whole number as an integer, since JavaScript writes 1.0 as 1."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, Mapping):
        checkpoint()
        return {key: _as_any_client_writes(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_as_any_client_writes, value))
    return value


def _clues(turn: Sequence[Message], item_id: str) -> bytes:
    # Gateways join blocks of reasoning in their own ways, so whitespace doesn't count.
    reasoning = "".join(message.reasoning or "" for message in turn)
    slices = (reasoning[start : start + _SLICE] for start in range(0, len(reasoning), _SLICE))
    call_ids = [call.id for message in turn for call in message.tool_calls if call.id]
    clues = "".join("".join(each.split()) for each in slices), "\n".join(call_ids), item_id
    return b"".join(map(_clue, clues))


def _clue(text: str) -> bytes:
    """The digest of a clue, which is all zeros if there is none."""
    return hashlib.sha256(text.encode()).digest()[:CLUE_BYTES] if text else bytes(CLUE_BYTES)
