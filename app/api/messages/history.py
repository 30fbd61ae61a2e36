"""The system prompt, messages and tools of an Anthropic request, as the core's types."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Annotated, Any, Literal, NotRequired, Required

from pydantic import ConfigDict, Field, TypeAdapter, model_validator, with_config
from typing_extensions import TypedDict

from app.api import limits
from app.api.fields.content_parts import ContentReader
from app.api.fields.history_builder import (
    CachedHistory,
    HistoryBuilder,
    only_known_types,
    read_call,
    read_history,
    required_string,
    without_billing_line,
)
from app.api.fields.past_compactions import PackedCompaction, decode_compaction, tools_packed_in
from app.api.fields.past_reasoning import is_reasoning, read_block
from app.api.fields.request_body import RequestObject
from app.api.fields.thinking_fields import Effort
from app.api.fields.tool_fields import ToolMode, ToolName, cannot_force, tool_use
from app.errors import ApiError
from app.grammar import ToolUse
from app.json_types import JsonObject, json_text
from app.prompt import Content, MediaPart, Message, Part, TextPart, Tool, text_of

_MODES: dict[str, ToolMode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


# Claude Code sends notes of its own beside a tool's result, as the user's text. A user message would start a
# new turn, and many templates would then drop the reasoning of the steps so far, so they join the result.
_REMINDER = re.compile(r"\s*(?><system-reminder>.*?</system-reminder>\s*)+", re.DOTALL)
# What the model is told, by the type of a block. It can still call a tool that was removed.
_TOOL_CHANGES = {
    "tool_addition": "can be called from here on",
    "tool_removal": "must not be called from here on",
}


class MessagesTool(RequestObject):
    type: str | None = Field(None, description="A tool of any type but `custom` is left out.")
    name: ToolName | None = None
    description: str | None = None
    input_schema: JsonObject | None = None
    input_examples: Annotated[list[Any], limits.max_items(limits.MAX_OPTIONS)] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    @property
    def builtin_type(self) -> str | None:
        """The type of a tool that Anthropic defines. None for one that the client defines."""
        if self.type == "custom" or self.input_schema:
            return None
        return self.type


_TOOLS = TypeAdapter(list[MessagesTool])


class MessagesToolChoice(RequestObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_a_bare_mode(cls, choice: Any) -> Any:
        """Take a mode that is written as a string, as clients of OpenAI's protocols do."""
        if choice == "required":
            return {"type": "any"}
        if isinstance(choice, str):
            return {"type": choice}
        return choice

    def use(self, declared: list[MessagesTool], tools: Sequence[Tool]) -> ToolUse | None:
        """Say what the model may call. `tools` are those of `declared` that the model is shown."""
        name = None
        if self.type == "tool":
            if self.name is None:
                raise ApiError("tool_choice.name is needed when the type is tool.", param="tool_choice.name")
            name = self.name
        any_of_none = self.type == "any" and not tools
        for tool in declared:
            if tool.builtin_type and (any_of_none or (name and tool.name == name)):
                raise cannot_force(tool.builtin_type)
        return tool_use(tools, _MODES[self.type], parallel=not self.disable_parallel_tool_use, name=name)


class ChangedTool(TypedDict, total=False):
    """A declared tool's name, or a new tool's definition."""

    name: str | None
    definition: MessagesTool | None


@with_config(ConfigDict(extra="allow"))
class InputBlock(TypedDict, total=False):
    """Text, thinking, a tool's use or its result, or a change of tools, as `type` says."""

    type: Required[str]
    text: str | None
    thinking: str | None
    signature: str | None
    id: str | None
    name: str | None
    input: Any
    tool_use_id: str | None
    content: Any
    is_error: bool | None
    status: Any
    tool: ChangedTool | None
    encrypted_content: Any
    tool_changes: Any


def _is_known(kind: str) -> bool:
    return kind in ("text", "thinking", *_TOOL_CHANGES) or kind.endswith(("tool_use", "tool_result"))


_Block = Annotated[InputBlock, only_known_types(_is_known)]
Blocks = str | Annotated[list[_Block], limits.max_items(limits.MAX_PARTS)]


class MessageOutputConfig(TypedDict, total=False):
    effort: Effort | None


class InputMessage(TypedDict):
    """A message of the history. A system message may have only `output_config`."""

    role: Literal["user", "assistant", "system"]
    content: NotRequired[Blocks | None]
    output_config: NotRequired[MessageOutputConfig | None]


def read_messages(
    system: Blocks, messages: list[InputMessage], reader: ContentReader, known: CachedHistory | None
) -> list[Message]:
    return read_system(system, reader) + read_history(messages, _read_message, "messages", reader, known)


def read_system(system: Blocks, reader: ContentReader) -> list[Message]:
    """The system prompt as a message, unless it is empty."""
    opening = HistoryBuilder("messages")
    _BlockReader(opening, reader).read_system(system, "system")
    return opening.finish()


def ends_in_summary(messages: list[InputMessage]) -> bool:
    content = messages[-1].get("content")
    return isinstance(content, list) and any(map(_is_summary, content[-1:]))


def latest_effort(messages: list[InputMessage]) -> str | None:
    """The effort of the last message that sets one."""
    for message in reversed(messages):
        if "output_config" in message and (effort := (message["output_config"] or {}).get("effort")):
            return effort
    return None


def tools_in(messages: list[InputMessage]) -> Iterator[MessagesTool]:
    """The tools that system messages define, or did before a compaction."""
    for message in messages:
        if not isinstance(content := message.get("content"), list):
            continue
        for block in content:
            if block["type"] == "tool_addition" and message["role"] == "system":
                if tool := (block.get("tool") or {}).get("definition"):
                    yield tool
            elif block["type"] == "compaction":
                yield from tools_packed_in(block.get("encrypted_content"), _TOOLS, "messages")


def _is_summary(block: InputBlock) -> bool:
    """Whether it is a compaction that has succeeded."""
    content = block.get("content")
    return block["type"] == "compaction" and isinstance(content, str) and bool(content.strip())


def read_tool(tool: MessagesTool, where: str) -> Tool:
    """A tool of the client's own, as the model is shown it."""
    if tool.name is None:
        raise ApiError(f"{where}.name is needed, beside input_schema.", param=f"{where}.name")
    lines = [f"Example input: {json_text(example)}" for example in tool.input_examples or ()]
    if tool.description:
        lines.insert(0, tool.description)
    return Tool(
        tool.name,
        description="\n".join(lines) or None,
        parameters=tool.input_schema or None,
        strict=tool.strict or None,
    )


def _read_message(message: InputMessage, at: int, history: HistoryBuilder, reader: ContentReader) -> None:
    role, content, where = message["role"], message.get("content") or "", f"messages[{at}].content"
    if role == "system":
        _BlockReader(history, reader).read_system(content, where)
    elif isinstance(content, str):
        history.add_content(role, content)
    elif role == "user":
        _BlockReader(history, reader).read_user(content, where)
    else:
        _BlockReader(history, reader).read_assistant(content, where)


class _BlockReader:
    """Adds a message's blocks to a history."""

    def __init__(self, history: HistoryBuilder, reader: ContentReader) -> None:
        self._history = history
        self._reader = reader

    def read_system(self, content: Blocks, where: str) -> None:
        if isinstance(content, str):
            texts, added = [content], []
        else:
            texts = [self._system_text(block, f"{where}[{at}]") for at, block in enumerate(content)]
            added = list(_added_tools(content))
        paragraphs = [without_billing_line(text) for text in texts]
        if any(paragraphs):
            self._history.add_content(
                "system", "\n\n".join(paragraph for paragraph in paragraphs if paragraph), added
            )

    def read_user(self, blocks: list[InputBlock], where: str) -> None:
        """Add a user's blocks. Results go first, because templates want them right after the calls."""
        parts: list[Part] = []
        for at, block in enumerate(blocks):
            if block["type"].endswith("tool_result"):
                self._read_result(block, f"{where}[{at}]")
            elif block["type"] == "compaction":
                self._read_compaction(block)
            else:
                parts += self._reader.parts(block, f"{where}[{at}]")
        if self._history.ends_in_result():
            reminders = list(takewhile(lambda part: _REMINDER.fullmatch(part.text), parts))
            self._history.add_to_result(reminders)
            parts = parts[len(reminders) :]
        if parts:
            self._history.add_content("user", parts)
        elif not blocks:
            self._history.add_content("user", "")

    def read_assistant(self, blocks: list[InputBlock], where: str) -> None:
        """Add an assistant's blocks, with the calls and results of any tools that Anthropic ran."""
        for at, block in enumerate(blocks):
            kind, place = block["type"], f"{where}[{at}]"
            if is_reasoning(block):
                self._history.add_reasoning(read_block(block, place, self._reader))
            elif kind == "compaction":
                self._read_compaction(block)
            elif kind.endswith("tool_use"):
                name = required_string(block, "name", place)
                self._history.add_call(
                    read_call(block.get("id"), name, self._reader.arguments(block.get("input")))
                )
            elif kind.endswith("tool_result"):
                self._read_result(block, place)
            else:
                self._history.add_content("assistant", self._reader.parts(block, place))

    def _system_text(self, block: InputBlock, where: str) -> str:
        if block["type"] not in _TOOL_CHANGES:
            return self._reader.text(block, where)
        tool = block.get("tool") or {}
        definition = tool.get("definition")
        name = definition.name if definition else tool.get("name")
        if not name:
            return text_of(self._reader.unknown({"type": block["type"]}))
        if block["type"] == "tool_removal":
            self._reader.adjusted["history.tool_removal"] = "text"
        return f"The tool {name} {_TOOL_CHANGES[block['type']]}."

    def _read_compaction(self, block: InputBlock) -> None:
        """Let a summary stand for what came before it. A block without one stands for nothing."""
        if not _is_summary(block):
            return
        if block.get("tool_changes"):
            self._reader.adjusted["history.tool_changes"] = "omitted"
        packed = decode_compaction(block.get("encrypted_content"), self._reader) or PackedCompaction()
        packed.summary = block["content"]
        packed.add_to(self._history, self._reader)

    def _read_result(self, block: InputBlock, where: str) -> None:
        if block["type"] == "tool_result":
            content = self._reader.result(block.get("content"), f"{where}.content")
        else:
            # The result of a tool that Anthropic ran has fields of that tool's own.
            content = self._reader.json(block.get("content"))
        if block.get("is_error") or block.get("status") == "failed":
            content = _marked_as_error(content)
        self._history.add_result(block.get("tool_use_id"), content, _referenced_tools(block))


def _added_tools(blocks: list[InputBlock]) -> Iterator[Tool | str]:
    """The tools that a system message adds: the definition of a new one, or the name of a declared one."""
    for block in blocks:
        if block["type"] != "tool_addition":
            continue
        tool = block.get("tool") or {}
        definition = tool.get("definition")
        if definition and definition.name and not definition.builtin_type:
            yield read_tool(definition, "")
        elif name := tool.get("name"):
            yield name


def _referenced_tools(result: InputBlock) -> list[str]:
    """The names in a result's `tool_reference` blocks. A declared tool is only looked up later."""
    content = result.get("content")
    if result["type"] != "tool_result" or not isinstance(content, list):
        return []
    references = (part for part in content if isinstance(part, dict) and part.get("type") == "tool_reference")
    return [part["tool_name"] for part in references if isinstance(part.get("tool_name"), str)]


def _marked_as_error(content: Content) -> Content:
    """Begin a result with "Error:", since templates have no flag for a failure."""
    if text_of(content).lower().startswith("error"):
        return content
    if isinstance(content, str):
        return f"Error: {content}"
    first, *rest = content
    if isinstance(first, MediaPart):
        return [TextPart("Error:"), *content]
    return [TextPart(f"Error: {first.text}"), *rest]
