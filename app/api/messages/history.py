"""The system prompt and messages of an Anthropic request, as chat messages."""

import re
from typing import Annotated, Any, Literal, Required

from pydantic import Field
from typing_extensions import TypedDict

from app.api import limits
from app.api.turns import Json, Turns, as_text, needed, text_of

# Claude Code puts a hash in this line that changes with each request, and nothing after it would be cached.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:.*\n*")


class InputBlock(TypedDict, total=False):
    """Text, thinking, a tool's use or its result, as `type` says."""

    type: Required[str]
    text: str | None
    thinking: str | None
    id: str | None
    name: str | None
    input: Any
    tool_use_id: str | None
    content: Any
    is_error: bool | None
    title: Any
    source: Any


Blocks = str | Annotated[list[InputBlock], Field(max_length=limits.MAX_PARTS)]


class InputMessage(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: Blocks


def read_messages(system: Blocks, messages: list[InputMessage]) -> list[Json]:
    turns = Turns()
    _read_system(system, "system", turns)
    for at, message in enumerate(messages):
        role, content, where = message["role"], message["content"], f"messages[{at}].content"
        if role == "system":
            _read_system(content, where, turns)
        elif isinstance(content, str):
            turns.say(role, content)
        else:
            (_read_user if role == "user" else _read_assistant)(content, where, turns)
    return turns.messages


def _read_system(content: Blocks, where: str, turns: Turns) -> None:
    parts: list[Any] = [content] if isinstance(content, str) else content
    texts = (_BILLING_LINE.sub("", text_of(part, f"{where}[{at}]")) for at, part in enumerate(parts))
    if text := "\n\n".join(filter(None, texts)):
        turns.say("system", text)


def _read_user(blocks: list[InputBlock], where: str, turns: Turns) -> None:
    """Results go first, because templates want them right after the calls."""
    texts = []
    for at, block in enumerate(blocks):
        if block["type"].endswith("tool_result"):
            _read_result(block, f"{where}[{at}]", turns)
        else:
            texts.append(text_of(block, f"{where}[{at}]"))
    if texts or not blocks:
        turns.say("user", "\n".join(texts))


def _read_assistant(blocks: list[InputBlock], where: str, turns: Turns) -> None:
    """The endings also match the tools that Anthropic runs, in a conversation that began there."""
    for at, block in enumerate(blocks):
        kind, place = block["type"], f"{where}[{at}]"
        if kind in ("thinking", "redacted_thinking"):
            turns.think(block.get("thinking") or "")
        elif kind.endswith("tool_use"):
            turns.call(block.get("id"), needed(block, "name", place), block.get("input"))
        elif kind.endswith("tool_result"):
            _read_result(block, place, turns)
        else:
            turns.say("assistant", text_of(block, place))


def _read_result(block: InputBlock, where: str, turns: Turns) -> None:
    content = block.get("content")
    text = text_of(content, f"{where}.content") if block["type"] == "tool_result" else as_text(content)
    # Templates have no flag for a failure.
    if block.get("is_error") and text[:5].lower() != "error":
        text = f"Error: {text}"
    turns.result(block.get("tool_use_id"), text)
