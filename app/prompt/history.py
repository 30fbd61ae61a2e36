"""Messages as clients send them, brought to one shape that no template has shaped yet.

Afterwards every string is clean, no value is None, roles are system, developer, user, assistant or tool,
content is a string or a list of text parts, and every call has an id that its result repeats.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from app.prompt.guard import Guard, unmask
from app.prompt.types import Json, PromptError
from parsers import Family

_ROLES = frozenset({"system", "developer", "user", "assistant", "tool"})
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class Arguments(NamedTuple):
    """A past call's arguments in both the forms that templates ask for."""

    values: Json
    written: str | None
    """The client's own JSON text, if it sent text."""

    def as_text(self) -> str:
        return self.written or json.dumps(self.values, ensure_ascii=False)


def text_of(message: Json) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


class History:
    def __init__(self, messages: Sequence[Mapping[str, Any]], guard: Guard, family: Family) -> None:
        self._guard = guard
        self._family = family
        self._unanswered: list[tuple[Any, Json]] = []
        self.calls = 0
        self.messages: list[Json] = []
        self.only_text = True
        """Every message is a role and a string, and none is a tool's."""
        clean_text = guard.clean_text
        for position, message in enumerate(messages):
            role, content = message.get("role"), message.get("content")
            if len(message) == 2 and type(content) is str and role in _ROLES and role != "tool":
                self.messages.append({"role": role, "content": clean_text(content)})
            else:
                self.only_text = False
                self.messages.append(self._message(message, f"messages[{position}]"))

    def _message(self, given: Mapping[str, Any], where: str) -> Json:
        message = {key: value for key, value in given.items() if value is not None}
        if message.get("role") == "function":
            message["role"] = "tool"
        if message.get("role") not in _ROLES:
            raise PromptError(f"{where} has an unknown role; use one of {sorted(_ROLES)}.", f"{where}.role")
        if "audio" in message:
            raise PromptError(f"{where} holds audio, and only text is supported.", f"{where}.audio")
        calls = message.pop("tool_calls", None)
        if legacy_call := message.pop("function_call", None):
            calls = calls or [{"function": legacy_call}]
        message = self._guard.clean(message)
        _read_content(message, f"{where}.content")
        _read_reasoning(message)
        if calls and message["role"] == "assistant":
            self._unanswered = []
            message["tool_calls"] = [self._call(call, f"{where}.tool_calls") for call in calls]
        else:
            message.setdefault("content", "")
        if message["role"] == "tool":
            self._link_result(message, given.get("tool_call_id"))
        return message

    def _call(self, given: Mapping[str, Any], where: str) -> Json:
        function = given.get("function") or given.get("custom") or given
        name = function.get("name")
        if not isinstance(name, str):
            raise PromptError(f"A call in {where} has no function name.", where)
        call_id = self._family.repair_call_id(given.get("id") or f"call_{self.calls}", name, self.calls)
        arguments = self._arguments(function.get("arguments", function.get("input")))
        call = {
            "id": self._guard.clean_text(call_id),
            "type": "function",
            "function": {"name": self._guard.clean_text(name), "arguments": arguments},
        }
        self._unanswered.append((given.get("id"), call))
        self.calls += 1
        return call

    def _arguments(self, given: Any) -> Arguments:
        if isinstance(given, Mapping):
            return Arguments(self._guard.clean(given), None)
        written = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        if written.strip() in ("", "null"):
            return Arguments({}, None)
        try:
            values = json.loads(written, strict=False)
        except (ValueError, RecursionError):
            values = None
        if not isinstance(values, dict):
            values = {"raw_arguments": written}
        return Arguments(self._guard.clean(values), self._guard.clean_text(written))

    def _link_result(self, result: Json, given_id: Any) -> None:
        """A result takes its call's repaired id. One without an id answers the first call still open."""
        for position, (call_id, call) in enumerate(self._unanswered):
            if not given_id or not call_id or given_id == call_id:
                result["tool_call_id"] = call["id"]
                del self._unanswered[position]
                return


def _read_content(message: Json, where: str) -> None:
    content = message.get("content")
    if isinstance(content, dict):
        content = [content]
    if isinstance(content, list):
        if thoughts := [_thought(part, where) for part in content if _is_thought(part)]:
            message.setdefault("reasoning_content", "\n".join(thoughts))
        message["content"] = [_text_part(part, where) for part in content if not _is_thought(part)] or ""
    elif content is not None and not isinstance(content, str):
        raise PromptError(f"{where} must be a string or a list of parts.", where)
    if refusal := message.pop("refusal", None):
        message["content"] = f"{text_of(message)}\n{refusal}" if message.get("content") else refusal


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking"


def _thought(part: Json, where: str) -> str:
    """Anthropic's clients send the thinking as a string, and Mistral's as parts."""
    thinking = part.get("thinking") or []
    pieces = thinking if isinstance(thinking, list) else [thinking]
    return "\n".join(_text_part(piece, where)["text"] for piece in pieces)


def _text_part(part: Any, where: str) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = str(part.get("type", "text")) if isinstance(part, dict) else type(part).__name__
    if kind not in _TEXT_PARTS:
        raise PromptError(
            f"{where} has a part of type {unmask(kind)[:40]!r}, and only text is supported.", where
        )
    text = part.get(_TEXT_PARTS[kind])
    if not isinstance(text, str):
        raise PromptError(f"{where} has a part with no text, and only text is supported.", where)
    return {"type": "text", "text": text}


def _read_reasoning(message: Json) -> None:
    """Like transformers, offer the reasoning as both `reasoning_content` and `thinking`."""
    given = [text for name in REASONING_FIELDS if isinstance(text := message.get(name), str)]
    if given:
        message["reasoning_content"] = message["thinking"] = next(filter(None, given), "")
