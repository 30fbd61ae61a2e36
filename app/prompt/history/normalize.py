"""Prepare messages as every template needs them: pair results with their calls, and escape each text.

Most templates print no ids, so the model can only pair the first result with the first call. But clients
send parallel results as they finish, and their ids may be missing, repeated or unknown.

An exchange is a run of the assistant's messages, with all that follows until it speaks again. Results move
only within their exchange, so what an earlier prompt held stays as it was.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from msgspec.structs import replace

from app.prompt.chat_messages import Content, Conversation, HistoryCall, Message, Part, TextPart, text_of
from app.prompt.history.custom_roles import USUAL_ROLES
from app.prompt.tokens.escaping import Escaper
from app.work import checkpoint
from parsers import Family

# Any number of results may repeat one call's name.
_MAX_LABEL_NAME = 128
# Gemma 4's template also takes results under this key of the assistant's message.
RESULTS_KEY = "tool_responses"


def normalize(conversation: Conversation, escaper: Escaper, family: Family) -> list[Message]:
    """The messages with every string escaped, and with call ids that suit the family.

    A result follows its call and repeats its id.
    """
    normalizer = _Normalizer(escaper, family, parts_are_lines=conversation.parts_are_lines)
    paired = pair_results(conversation.messages)
    normalized: list[Message] = []
    for start in range(0, len(paired), 64):
        checkpoint()
        normalized += map(normalizer.message, paired[start : start + 64])
    return normalized


class _Normalizer:
    """Escapes the messages of one conversation and renews their ids. It must get them in order."""

    def __init__(self, escaper: Escaper, family: Family, *, parts_are_lines: bool) -> None:
        self._escaper = escaper
        self._family = family
        self._parts_are_lines = parts_are_lines
        self._calls_seen = 0
        # The id that each call so far has got, by the id that it had.
        self._ids: dict[str | None, str] = {}

    def message(self, message: Message) -> Message:
        escaper = self._escaper.for_results if message.role == "tool" else self._escaper
        if message.role not in USUAL_ROLES:
            # It may be a model's own name for a tool's result, such as `ipython`.
            escaper = escaper.for_results
            message = replace(message, role=escaper.text(message.role))
        content = message.content
        content = escaper.text(content) if isinstance(content, str) else self._parts(content, escaper)
        if content is not message.content:
            message = replace(message, content=content)
        if message.reasoning:
            message = replace(message, reasoning=escaper.text(message.reasoning))
        if message.extra:
            extra = escaper.json(message.extra)
            if results := message.extra.get(RESULTS_KEY):
                extra = extra | {RESULTS_KEY: escaper.for_results.json(results)}
            message = replace(message, extra=extra)
        if message.name:
            message = replace(message, name=self._escaper.text(message.name))
        if message.tool_calls:
            message = replace(message, tool_calls=[self._call(call) for call in message.tool_calls])
        if message.call_id:
            return replace(
                message, call_id=self._ids.get(message.call_id) or self._escaper.text(message.call_id)
            )
        return message

    def _parts(self, content: list[Part] | None, escaper: Escaper) -> Content | None:
        if content is None:
            return None
        if self._parts_are_lines:
            return escaper.text(text_of(content))
        return [TextPart(escaper.text(part.text)) for part in content]

    def _call(self, call: HistoryCall) -> HistoryCall:
        index = self._calls_seen
        self._calls_seen += 1
        call_id = self._escaper.text(self._family.repair_call_id(call.id or "", call.name, index))
        self._ids[call.id] = call_id
        return HistoryCall(
            name=self._escaper.text(call.name),
            arguments=self._escaper.json(call.arguments),
            id=call_id,
            arguments_text=call.arguments_text and self._escaper.text(call.arguments_text),
        )


def pair_results(messages: Sequence[Message]) -> list[Message]:
    """Put each result after its call. Both get an id that is unique in their exchange."""
    if not any(message.tool_calls or message.role == "tool" for message in messages):
        return list(messages)
    pairing = _Pairing()
    paired: list[Message] = []
    for turn, replies in _exchanges(messages):
        checkpoint()
        paired += pairing.exchange(turn, replies)
    return paired


def _exchanges(messages: Sequence[Message]) -> Iterator[tuple[list[Message], list[Message]]]:
    """Each run of the assistant's messages, with the other messages that follow it."""
    turn: list[Message] = []
    for by_assistant, run in groupby(messages, key=lambda message: message.role == "assistant"):
        if by_assistant:
            turn = list(run)
        else:
            yield turn, list(run)
            turn = []
    yield turn, []


@dataclass(slots=True)
class _CallEntry:
    """A call, and the results found for it."""

    call: HistoryCall
    given_id: str | None
    results: list[Message]


class _Pairing:
    """Pairs results with calls. It must get the exchanges of one conversation in order."""

    def __init__(self) -> None:
        self._calls_seen = 0
        self._earlier_names: dict[str | None, str] = {}

    def exchange(self, turn: list[Message], replies: list[Message]) -> list[Message]:
        calls = [call for message in turn for call in message.tool_calls]
        if not calls:
            return turn + [self._labelled_if_late(reply) for reply in replies]
        entries = self._entries(calls)
        rest = self._place_without_id(self._place_by_id(replies, entries), entries)
        paired = _with_results(turn, entries) + [self._labelled_if_late(reply) for reply in rest]
        self._earlier_names.update({call.id: call.name for call in calls if call.id})
        return paired

    def _entries(self, calls: list[HistoryCall]) -> list[_CallEntry]:
        """An entry for each call, with a new id where its own is missing or repeated."""
        given_ids = {call.id for call in calls}
        used_ids = set()
        entries = []
        for call in calls:
            entry = _CallEntry(call, call.id, [])
            if not call.id or call.id in used_ids:
                new_id = f"call_{self._calls_seen}"
                while new_id in given_ids:
                    new_id += "x"
                entry.call = replace(call, id=new_id)
            used_ids.add(call.id)
            entries.append(entry)
            self._calls_seen += 1
        return entries

    def _place_by_id(self, replies: list[Message], entries: list[_CallEntry]) -> list[Message]:
        """Give results to calls by id, and return the other replies. Calls that share an id take turns."""
        by_id = defaultdict[str | None, deque[_CallEntry]](deque)
        for entry in entries:
            if entry.given_id:
                by_id[entry.given_id].append(entry)
        rest = []
        for reply in replies:
            if reply.role == "tool" and (waiting := by_id.get(reply.call_id)):
                waiting[0].results.append(reply)
                if len(waiting) > 1:
                    waiting.popleft()
            else:
                rest.append(reply)
        return rest

    def _place_without_id(self, replies: list[Message], entries: list[_CallEntry]) -> list[Message]:
        """Give a result to the first open call where either has no id, and return the other replies.

        A result that names its tool answers the first open call to that tool.
        """
        if not replies:
            return replies
        in_order = deque(entries)
        without_id = deque(entry for entry in entries if not entry.given_id)
        by_name = defaultdict[str | None, deque[_CallEntry]](deque)
        for each in entries:
            by_name[each.call.name].append(each)
        rest = []
        for reply in replies:
            entry = None
            if reply.role == "tool" and not reply.call_id:
                entry = _first_open(by_name[reply.name]) or _first_open(in_order)
            elif reply.role == "tool" and reply.call_id not in self._earlier_names:
                entry = _first_open(without_id)
            if entry:
                entry.results.append(reply)
            else:
                rest.append(reply)
        return rest

    def _labelled_if_late(self, reply: Message) -> Message:
        """Label a result for an earlier exchange, which would otherwise pass for the latest call's."""
        if reply.role != "tool" or reply.call_id not in self._earlier_names:
            return reply
        label = f"Result of the earlier call to {self._earlier_names[reply.call_id][:_MAX_LABEL_NAME]}:"
        return replace(reply, content=f"{label}\n{text_of(reply.content)}")


def _first_open(entries: deque[_CallEntry]) -> _CallEntry | None:
    while entries:
        entry = entries.popleft()
        if not entry.results:
            return entry
    return None


def _with_results(turn: list[Message], entries: list[_CallEntry]) -> list[Message]:
    """The turn with each message's results, which come before the next calls or else at the end."""
    placed: list[Message] = []
    results: list[Message] = []
    start = 0
    for message in turn:
        if not message.tool_calls:
            placed.append(message)
            continue
        own = entries[start : start + len(message.tool_calls)]
        start += len(own)
        placed += results
        placed.append(replace(message, tool_calls=[entry.call for entry in own]))
        results = [replace(result, call_id=entry.call.id) for entry in own for result in entry.results]
    return placed + results
