"""Prepare a conversation's messages in the ways that every template needs."""

from msgspec.structs import replace

from app.prompt.history.results import pair_results
from app.prompt.messages import Content, Conversation, HistoryCall, Message, Part, TextPart, text_of
from app.prompt.tokens.control_tokens import Escaper
from app.work import checkpoint
from parsers import Family

# Gemma 4's template also takes results under this key of the assistant's message.
_RESULTS_KEY = "tool_responses"


def normalize(conversation: Conversation, mask: Escaper, family: Family) -> list[Message]:
    """Afterwards every string is masked, and every call has an id that suits the family.

    A result follows its call and repeats its id.
    """
    normalizer = _Normalizer(mask, family, parts_are_lines=conversation.parts_are_lines)
    paired = pair_results(conversation.messages)
    normalized: list[Message] = []
    for start in range(0, len(paired), 64):
        checkpoint()
        normalized += map(normalizer.message, paired[start : start + 64])
    return normalized


class _Normalizer:
    """Takes the messages of one conversation, in order."""

    def __init__(self, mask: Escaper, family: Family, *, parts_are_lines: bool) -> None:
        self._mask = mask
        self._family = family
        self._parts_are_lines = parts_are_lines
        self._calls_seen = 0
        # The id that each call so far has got, by the id that it had.
        self._ids: dict[str | None, str] = {}

    def message(self, message: Message) -> Message:
        mask = self._mask.for_results if message.role == "tool" else self._mask
        content = message.content
        content = mask.text(content) if isinstance(content, str) else self._parts(content, mask)
        if content is not message.content:
            message = replace(message, content=content)
        if message.reasoning:
            message = replace(message, reasoning=mask.text(message.reasoning))
        if message.extra:
            extra = mask.json(message.extra)
            if results := message.extra.get(_RESULTS_KEY):
                extra = extra | {_RESULTS_KEY: mask.for_results.json(results)}
            message = replace(message, extra=extra)
        if message.name:
            message = replace(message, name=self._mask.text(message.name))
        if message.tool_calls:
            message = replace(message, tool_calls=[self._call(call) for call in message.tool_calls])
        if message.call_id:
            return replace(
                message, call_id=self._ids.get(message.call_id) or self._mask.text(message.call_id)
            )
        return message

    def _parts(self, content: list[Part] | None, mask: Escaper) -> Content | None:
        if content is None:
            return None
        if self._parts_are_lines:
            return mask.text(text_of(content))
        return [TextPart(mask.text(part.text)) for part in content]

    def _call(self, call: HistoryCall) -> HistoryCall:
        index = self._calls_seen
        self._calls_seen += 1
        call_id = self._mask.text(self._family.repair_call_id(call.id or "", call.name, index))
        self._ids[call.id] = call_id
        return HistoryCall(
            name=self._mask.text(call.name),
            arguments=self._mask.json(call.arguments),
            id=call_id,
            arguments_text=call.arguments_text and self._mask.text(call.arguments_text),
        )
