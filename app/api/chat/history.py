"""The messages of a chat request, as the core's messages."""

from collections.abc import Mapping
from typing import Annotated, Any, NotRequired, Required, get_args

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict

from app.api import limits
from app.api.fields.content_parts import ContentReader, as_lines, check_part_count
from app.api.fields.history_builder import (
    CachedHistory,
    HistoryBuilder,
    read_call,
    read_history,
    without_billing_line,
)
from app.api.fields.past_reasoning import (
    first_spelling,
    is_reasoning,
    read_block,
    read_blocks,
    split_reasoning,
)
from app.errors import ApiError
from app.json_types import JsonObject
from app.prompt import Content, HistoryCall, Message, Part, Role, TextPart

_Role = Annotated[
    str, Field(min_length=1, max_length=limits.MAX_ROLE_LENGTH, examples=[*get_args(Role), "function"])
]
_Parts = Annotated[list[JsonObject | str], limits.max_items(limits.MAX_PARTS)]
# A tool's result may be any JSON. `_read_content` refuses that for the other roles.
_Content = Annotated[str | _Parts | JsonObject | Any, Field(union_mode="left_to_right")]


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
    """A message of the history. Any other key reaches the chat template as it is."""

    role: Required[_Role]
    content: _Content | None
    name: str | None
    reasoning_content: str | None
    reasoning: str | None
    thinking_blocks: Any
    reasoning_details: Any
    refusal: str | None
    tool_calls: Annotated[list[PastCall], limits.max_items(limits.MAX_PARTS)] | None
    tool_call_id: str | None
    function_call: PastFunction | None
    audio: Any
    images: Any


_KNOWN_KEYS = frozenset(ChatInputMessage.__annotations__)


def read_messages(
    given: list[ChatInputMessage], reader: ContentReader, known: CachedHistory | None
) -> list[Message]:
    return read_history(given, _add_message, "messages", reader, known)


def _add_message(given: ChatInputMessage, at: int, history: HistoryBuilder, reader: ContentReader) -> None:
    history.add(_read_message(given, f"messages[{at}]", reader))


def _read_message(given: ChatInputMessage, where: str, reader: ContentReader) -> Message:
    role = given["role"]
    if role == "function":
        role = "tool"

    if role == "tool":
        content: Content | None = reader.result(given.get("content"), f"{where}.content")
        thoughts = None
    else:
        content, thoughts = _read_content(given.get("content"), role, f"{where}.content", reader)
    if role == "system" and content:
        content = _as_instructions(content)
    if given.get("audio") is not None:
        audio = {"type": "audio", "audio": given["audio"]}
        content = _with_parts(content, [reader.attachment("audio", audio, f"{where}.audio")])
    if images := given.get("images"):  # Ollama's clients put them here.
        listed = images if isinstance(images, list) else [images]
        as_parts = [{"type": "image", "image": image} for image in listed[: limits.MAX_PARTS + 1]]
        content = _with_parts(content, reader.parts(as_parts, f"{where}.images"))
    if refusal := given.get("refusal"):
        content = as_lines([content, refusal]) if content else refusal
    calls = _read_calls(given, where, reader) if role == "assistant" else ()
    if content is None and not calls:
        content = ""
    extra = _extra_keys(given, where)
    # It is gpt-oss's name for the reasoning, which reaches a template under that name too.
    thinking = extra.pop("thinking") if isinstance(extra.get("thinking"), str) else None
    spellings = [given.get("reasoning_content"), thoughts, given.get("reasoning"), thinking]
    for key in ("thinking_blocks", "reasoning_details"):
        if key in given:
            spellings.append(read_blocks(given.get(key), f"{where}.{key}", reader) or None)
    return Message(
        role,
        content,
        reasoning=first_spelling(spellings, reader),
        tool_calls=calls,
        call_id=given.get("tool_call_id"),
        name=given.get("name"),
        extra=extra or None,
    )


def _as_instructions(content: Content) -> Content:
    if isinstance(content, str):
        return without_billing_line(content)
    kept: list[Part] = []
    for part in content:
        if (text := without_billing_line(part.text)) == part.text:
            kept.append(part)
        elif text:
            kept.append(TextPart(text))
    return kept or ""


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
    given: Any, role: str, where: str, reader: ContentReader
) -> tuple[Content | None, str | None]:
    """The content, and the text of any parts of reasoning that were among it."""
    if given is None or isinstance(given, str):
        return given, None
    if isinstance(given, dict):
        if role != "user" and is_reasoning(given):
            return "", read_block(given, where, reader)
        return reader.parts(given, where), None
    if not isinstance(given, list) or not all(isinstance(member, dict | str) for member in given):
        raise ApiError(f"{where} must be a string or a list of parts.", param=where)
    check_part_count(given, where)
    if role == "user":  # No template looks for reasoning there.
        return reader.content(given or "", where), None
    parts, thoughts = split_reasoning(given, where, reader)
    return parts or "", thoughts


def _read_calls(given: ChatInputMessage, where: str, reader: ContentReader) -> tuple[HistoryCall, ...]:
    if calls := given.get("tool_calls"):
        return tuple(_read_call(call, f"{where}.tool_calls[{at}]", reader) for at, call in enumerate(calls))
    if legacy := given.get("function_call"):
        return (read_call(None, legacy["name"], reader.arguments(legacy.get("arguments"))),)
    return ()


def _read_call(call: PastCall, where: str, reader: ContentReader) -> HistoryCall:
    function: Mapping[str, Any] = call.get("function") or call.get("custom") or {}
    name = function.get("name")
    if not isinstance(name, str):
        raise ApiError(f"{where} has no function name.", param=where)
    arguments = function.get("arguments")
    if arguments is None and not call.get("function"):
        # A custom tool's free text, in the form in which the model writes it.
        arguments = {"input": function.get("input") or ""}
    return read_call(call.get("id"), name, reader.arguments(arguments))
