"""Chat messages, built from the items or blocks in which other protocols send a history."""

from typing import Any

from app.api.encoder import encode
from app.errors import Refusal

Json = dict[str, Any]

# The key that holds the text, by the type of a part.
_TEXT_KEYS = {
    **dict.fromkeys(("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text"),
    "refusal": "refusal",
    "tool_reference": "tool_name",
}


class Turns:
    """All that the assistant writes between two other messages is one turn, as it was when generated."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def say(self, role: str, text: str) -> None:
        if role == "assistant":
            self._add("content", text)
        else:
            self.messages.append({"role": role, "content": text})

    def think(self, text: str) -> None:
        if text:
            self._add("reasoning_content", text)

    def call(self, call_id: str | None, name: str, arguments: Any) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn().setdefault("tool_calls", []).append(call)

    def result(self, call_id: str | None, text: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def _add(self, field: str, text: str) -> None:
        turn = self._turn()
        # Taken out first, so that the string grows in place however many pieces there are.
        grown = turn.pop(field, "")
        grown += f"\n{text}" if grown and text else text
        turn[field] = grown

    def _turn(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]


def text_of(content: Any, where: str) -> str:
    """The text of a string, a part or a list of parts. `where` is its place in the request."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "\n".join(text_of(part, f"{where}[{at}]") for at, part in enumerate(content))
    if not isinstance(content, dict):
        raise Refusal(f"{where} must be a string or a list of parts.", param=where)
    kind = str(content.get("type", "text"))
    if kind == "search_result":
        found = [content.get("title"), content.get("source"), content.get("content")]
        return text_of(found, where)
    if kind not in _TEXT_KEYS:
        raise Refusal(f"{where} has the type {kind[:40]!r}, and only text is supported.", param=where)
    return needed(content, _TEXT_KEYS[kind], where)


def needed(item: Any, key: str, where: str) -> str:
    if not isinstance(value := item.get(key), str):
        raise Refusal(f"{where}.{key} is needed, as a string.", param=f"{where}.{key}")
    return value


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else encode(value).decode()
