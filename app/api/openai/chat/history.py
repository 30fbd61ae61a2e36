"""The messages of a chat request, as the core's messages."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired, Required

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict

from app.api import limits
from app.api.fields.content import ContentReader, as_lines
from app.api.fields.encoded_reasoning import decode_reasoning
from app.api.fields.history import KnownItems, read_history
from app.api.fields.turns import Turns
from app.api.fields.values import read_call
from app.errors import ApiError
from app.json_types import JsonObject
from app.prompt import Content, Message, Part, TextPart, ToolCall

_Parts = Annotated[list[JsonObject | str], limits.at_most(limits.MAX_PARTS)]


class PastFunction(TypedDict):
    name: str
    arguments: NotRequired[Any]


class PastCall(TypedDict, total=False):
    id: str | None
    type: str | None
    function: PastFunction | None
    custom: JsonObject | None


@with_config(ConfigDict(extra="allow"))
class ChatInputMessage(TypedDict, total=False):
    """Any other key reaches the chat template as it is."""

    role: Required[Literal["system", "developer", "user", "assistant", "tool", "function"]]
    content: Annotated[str | _Parts | JsonObject, Field(union_mode="left_to_right")] | None
    name: str | None
    reasoning_content: str | None
    reasoning: str | None
    refusal: str | None
    tool_calls: Annotated[list[PastCall], limits.at_most(limits.MAX_PARTS)] | None
    tool_call_id: str | None
    function_call: PastFunction | None
    audio: Any
    images: Any


_KNOWN_KEYS = frozenset(ChatInputMessage.__annotations__)


def read_messages(
    given: list[ChatInputMessage], reader: ContentReader, known: KnownItems | None
) -> list[Message]:
    return read_history(given, _add_message, "messages", reader, known)


def _add_message(given: ChatInputMessage, at: int, turns: Turns, reader: ContentReader) -> None:
    turns.add(_read_message(given, f"messages[{at}]", reader))


def _read_message(given: ChatInputMessage, where: str, reader: ContentReader) -> Message:
    role = given["role"]
    if role == "function":
        role = "tool"

    if role == "tool":
        content: Content | None = reader.result(given.get("content"), f"{where}.content")
        thoughts = None
    else:
        content, thoughts = _read_content(given.get("content"), f"{where}.content", reader)
    if given.get("audio") is not None:
        audio = {"type": "audio", "audio": given["audio"]}
        content = _with_parts(content, [reader.attachment("audio", audio, f"{where}.audio")])
    if images := given.get("images"):  # Ollama's clients put them here.
        listed = images if isinstance(images, list) else [images]
        as_parts = [{"type": "image", "image": image} for image in listed[: limits.MAX_PARTS + 1]]
        content = _with_parts(content, reader.parts(as_parts, f"{where}.images"))
    if refusal := given.get("refusal"):
        content = as_lines([content, refusal]) if content else refusal
    calls = _read_calls(given, where) if role == "assistant" else ()
    if content is None and not calls:
        content = ""
    reasoning, extra = _reasoning(given, thoughts), _extra_keys(given, where)
    if not reasoning and isinstance(extra.get("thinking"), str):
        # It is gpt-oss's name for the reasoning, which reaches a template under that name too.
        reasoning = extra.pop("thinking")
    return Message(
        role,
        content,
        reasoning=reasoning,
        tool_calls=calls,
        call_id=given.get("tool_call_id"),
        name=given.get("name"),
        extra=extra or None,
    )


def _extra_keys(given: Mapping[str, Any], where: str) -> JsonObject:
    if given.keys() <= _KNOWN_KEYS:
        return {}
    extra = {key: value for key, value in given.items() if key not in _KNOWN_KEYS and value is not None}
    if len(extra) > limits.MAX_EXTRA_KEYS:
        raise ApiError(f"{where} has more than {limits.MAX_EXTRA_KEYS} unknown keys.", param=where)
    return extra


def _with_parts(content: Content | None, parts: list[Part]) -> Content:
    if not content:
        return parts
    if isinstance(content, str):
        return [TextPart(content), *parts]
    return [*content, *parts]


def _read_content(
    given: str | list[JsonObject | str] | JsonObject | None, where: str, reader: ContentReader
) -> tuple[Content | None, str | None]:
    """The content, and the text of any `thinking` parts that were among it."""
    if given is None or isinstance(given, str):
        return given, None
    if isinstance(given, dict):
        members: dict[str, JsonObject | str] = {where: given}
    else:
        members = {f"{where}[{at}]": member for at, member in enumerate(given)}

    parts: list[Part] = []
    thoughts = []
    for place, member in members.items():
        if isinstance(member, dict) and member.get("type") in ("thinking", "redacted_thinking"):
            # Anthropic's clients send it as a string, and Mistral's as parts.
            thinking = member.get("thinking") or decode_reasoning(member.get("signature"))
            thoughts.append(reader.text(thinking, f"{place}.thinking"))
        else:
            parts += reader.parts(member, place)
    if not thoughts:
        return parts or "", None
    return parts or "", "\n".join(thoughts)


def _reasoning(given: ChatInputMessage, thoughts: str | None) -> str | None:
    """Empty reasoning is kept, since some templates tell it from none."""
    reasoning = given.get("reasoning_content")
    if reasoning is None:
        reasoning = thoughts
    if not reasoning and given.get("reasoning") is not None:
        return given["reasoning"]
    return reasoning


def _read_calls(given: ChatInputMessage, where: str) -> tuple[ToolCall, ...]:
    if calls := given.get("tool_calls"):
        return tuple(_read_call(call, f"{where}.tool_calls[{at}]") for at, call in enumerate(calls))
    if legacy := given.get("function_call"):
        return (read_call(None, legacy["name"], legacy.get("arguments")),)
    return ()


def _read_call(call: PastCall, where: str) -> ToolCall:
    function: Mapping[str, Any] = call.get("function") or call.get("custom") or {}
    name = function.get("name")
    if not isinstance(name, str):
        raise ApiError(f"{where} has no function name.", param=where)
    arguments = function.get("arguments")
    if arguments is None and not call.get("function"):
        # A custom tool's free text, in the form in which the model writes it.
        arguments = {"input": function.get("input") or ""}
    return read_call(call.get("id"), name, arguments)
