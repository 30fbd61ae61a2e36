"""Pack a compaction into the opaque field of the client's item, and read it back.

Clients keep these in saved conversations, so the format must stay readable: a prefix, and then the JSON of
`PackedCompaction` in base64. Another format needs another prefix. It is encoded, and is no secret.

Some clients send their whole history again with the item, and others only the item. So it holds all that a
prompt needs of that history, and both get the same prompt. Media in it have become their notes.
"""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Annotated, TypeVar

from msgspec import Meta, Struct, json
from pydantic import TypeAdapter, ValidationError

from app.api import limits
from app.api.fields.content_parts import ContentReader
from app.api.fields.history_builder import HistoryBuilder, read_call
from app.context.compaction import Compaction
from app.context.turns import said
from app.decoding import check_depth
from app.errors import ApiError
from app.json_types import JsonObject, json_text
from app.prompt import Message, Role, text_of

_PREFIX = "prefrontal-compaction:"
Definition = TypeVar("Definition")


class _PackedCall(Struct):
    id: str | None
    name: str
    arguments: str


class _PackedMessage(Struct, omit_defaults=True):
    role: Role
    text: str = ""
    reasoning: str | None = None
    calls: Annotated[list[_PackedCall], Meta(max_length=limits.MAX_PARTS)] = []
    call_id: str | None = None


class PackedCompaction(Struct, omit_defaults=True):
    """What the opaque field holds."""

    # Empty where the item shows it in a field of its own.
    summary: str = ""
    # Instructions, and the messages that follow the summary.
    kept: Annotated[list[_PackedMessage], Meta(max_length=limits.MAX_MESSAGES)] = []
    # The tools that the history had added to the request's, as the client defined them, and the names of
    # the deferred ones that it had loaded.
    tools: Annotated[list[JsonObject], Meta(max_length=limits.MAX_TOOLS)] = []
    loaded: Annotated[list[str], Meta(max_length=limits.MAX_TOOLS)] = []
    follows_questions: bool = False

    def encoded(self) -> str:
        return _PREFIX + b64encode(json.encode(self)).decode()

    def add_to(self, history: HistoryBuilder, reader: ContentReader) -> None:
        kept = [
            Message(
                each.role,
                each.text,
                each.reasoning,
                tuple(read_call(call.id, call.name, reader.arguments(call.arguments)) for call in each.calls),
                each.call_id,
            )
            for each in self.kept
        ]
        history.add_compaction(Compaction(self.summary, kept, self.follows_questions), self.loaded)


def packed_messages(compaction: Compaction, resent: Sequence[Message]) -> list[_PackedMessage]:
    """The messages that it keeps, but for empty instructions and those `resent` in a field of their own."""
    left_out = {("system", ""), ("developer", ""), *map(said, resent)}
    return [_packed(message) for message in compaction.kept if said(message) not in left_out]


def decode_compaction(field: object, reader: ContentReader) -> PackedCompaction | None:
    """Unpack what `PackedCompaction.encoded` gave. None for another provider's, or one that is damaged."""
    if not isinstance(field, str) or not field.startswith(_PREFIX):
        return None
    try:
        text = b64decode(field.removeprefix(_PREFIX)).decode()
        return json.decode(reader.arguments(text), type=PackedCompaction)
    except (ValueError, RecursionError):
        return None


def tools_packed_in(field: object, adapter: TypeAdapter[list[Definition]], param: str) -> list[Definition]:
    """The tools in a compaction's opaque field, validated as those of a request are."""
    packed = decode_compaction(field, ContentReader())
    if packed is None or not packed.tools:
        return []
    check_depth({"tools": packed.tools})
    try:
        return adapter.validate_python(packed.tools)
    except ValidationError:
        message = "The encrypted_content of a compaction is damaged. Send it back as it was given."
        raise ApiError(message, param=param) from None


def _packed(message: Message) -> _PackedMessage:
    calls = [
        _PackedCall(call.id, call.name, call.arguments_text or json_text(call.arguments))
        for call in message.tool_calls
    ]
    role: Role = message.role  # type: ignore[assignment]  # Only chat has other roles.
    return _PackedMessage(role, text_of(message.content), message.reasoning, calls, message.call_id)
