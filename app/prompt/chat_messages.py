"""A conversation, in terms that no protocol owns.

Each protocol checks what its client sent and makes these types of it. The prompt package trusts them, and
never changes one in place.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from app.json_types import JsonObject
from app.media.media_items import Modality

Role = Literal["system", "developer", "user", "assistant", "tool"]
INSTRUCTION_ROLES = ("system", "developer")
# The only key of a past call's arguments if they were no JSON object. Its value is their text.
RAW_ARGUMENTS = "raw_arguments"


class TextPart(Struct, frozen=True):
    """One text in a list of content parts."""

    text: str


class MediaPart(TextPart, frozen=True):
    """An image, a sound, a video or a file, as the client sent it. Its text is a note that it was left out.

    `app/generation/attachments.py` replaces each one before a prompt is made.
    """

    modality: Modality
    source: str
    """A URL or bare base64. It is empty if the part has neither."""
    kind: str
    """The part's type in the client's protocol."""
    param: str
    asks_low_detail: bool = False
    is_required: bool = False
    """Whether the request is refused if it would be left out, wherever in the history it stands."""


class ToolReference(TextPart, frozen=True):
    """In a result, a loaded tool that the template writes by itself. Its text is the tool's definition."""

    name: str


# Every kind of part has a text.
Part: TypeAlias = TextPart
# Some templates render a string and a list of one part differently, so the two are kept apart.
Content: TypeAlias = str | list[Part]


class HistoryCall(Struct, frozen=True):
    """A call that the assistant made in an earlier turn."""

    name: str
    arguments: JsonObject
    id: str | None = None
    arguments_text: str | None = None
    """The arguments as the client wrote them, if it sent text. This need not be valid JSON."""


class Message(Struct, frozen=True):
    """One turn of a conversation, or a tool's result."""

    role: Role | str
    """A chat message may have any other. `history/custom_roles.py` fits those to a template."""
    content: Content | None = ""
    """None only beside calls, where some templates tell it from an empty string."""
    reasoning: str | None = None
    tool_calls: Sequence[HistoryCall] = ()
    """Only in an assistant's message."""
    call_id: str | None = None
    """In a tool's message, the call that it answers."""
    name: str | None = None
    extra: JsonObject | None = None
    """Keys of the client's own, such as `prefix`, for a template that reads them."""
    is_summary: bool = False
    """In a user's message: it stands for the messages that a compaction has replaced."""
    is_cleared: bool = False
    """In an assistant's message: an edit has taken its reasoning, which no exact history may bring back."""
    loaded_tools: "Sequence[Tool | str]" = ()
    """In a result or in instructions, the tools that can be called from here on: definitions, or names.

    Only those among the conversation's `tools` count. `history/loaded_tools.py` writes them.
    """


@dataclass(frozen=True)
class InputGrammar:
    """The grammar of a custom tool's input. `param` is the field of the request that a refusal names."""

    syntax: Literal["lark", "regex"]
    definition: str
    param: str = field(default="tools", compare=False)


class Tool(Struct, frozen=True):
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    as_sent: JsonObject | None = None
    """The client's own JSON, if it has the format that templates take: `{"type": ..., "function": ...}`.

    Templates print a tool as JSON, so the order of its keys and any extra keys are part of the prompt.
    """
    deferred: bool = False
    """It belongs at the message that loads it. Without such a message it stands at the top, as any other."""
    grammar: InputGrammar | None = None
    """For the one string of its `parameters`. A prompt shows it only if the description does."""


class Conversation(Struct, frozen=True):
    """All that a prompt is made from."""

    messages: Sequence[Message]
    """At least one."""
    tools: Sequence[Tool] = ()
    """All that the model may call, with those that messages load."""
    template_kwargs: Mapping[str, Any] = {}
    documents: Sequence[JsonObject] = ()
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    parts_are_lines: bool = False
    """A message's text parts are the lines of one text, even for a template that takes a list of parts."""
    param: str = "messages"
    """The request field that the messages came from. An error about the whole prompt names it."""
    has_media: bool = False
    """Whether a message may have a `MediaPart`, or the mark that `media_placeholders.py` makes for one."""
    dropped_call_ids: frozenset[str] = frozenset()
    """The ids of calls that the client may still have, though they are no longer among the messages."""


def text_of(content: Content | None) -> str:
    """The text of a message's content, with a line for each part."""
    if content is None:
        return ""
    if isinstance(content, str):
        return content
    return "\n".join([part.text for part in content])


def opening_length(messages: Sequence[Message]) -> int:
    """The number of instructions with which a history begins."""
    others = (at for at, message in enumerate(messages) if message.role not in INSTRUCTION_ROLES)
    return next(others, len(messages))


def count_calls(messages: Sequence[Message]) -> int:
    return sum([len(message.tool_calls) for message in messages])


def just_attached(messages: Sequence[Message], *, prefilled: bool = False) -> Sequence[Part]:
    """The parts of the newest message, if it is the user's.

    Instructions and a prefill may come after that message. Not all that has the user's role is the user's,
    though: where a protocol or a model takes no image in a tool's result, agents send it as a user message
    right after the result. So there are none if a result has come since the assistant last wrote.
    """
    if prefilled and messages[-1].role == "assistant":
        messages = messages[:-1]
    newest = None
    for message in reversed(messages):
        if message.role == "tool":
            return ()
        if message.role == "assistant":
            break
        if message.role == "user" and newest is None:
            newest = message
    if newest is None or not isinstance(newest.content, list):
        return ()
    return newest.content


def joined(messages: Sequence[Message]) -> Message:
    """One message that says what these say, in the role of the first."""
    if len(messages) == 1:
        return messages[0]
    texts = [text_of(message.content) for message in messages]
    whole = replace(messages[0], content="\n\n".join(text for text in texts if text))
    thoughts = [message.reasoning for message in messages if message.reasoning is not None]
    if thoughts:
        return replace(whole, reasoning="\n\n".join(thoughts))
    return whole
