"""What the protocols share about tools: the choice among them, built-in tools and custom tools."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

from msgspec import DecodeError, json
from pydantic import Field

from app.api import limits
from app.api.fields.request_body import Reported, quoted
from app.errors import ApiError
from app.grammar import ToolUse
from app.prompt import InputGrammar, Tool
from parsers import Outcome

ToolName = Annotated[str, Field(min_length=1, max_length=limits.MAX_NAME_LENGTH)]
ToolMode = Literal["auto", "none", "required"]
# For a tool's `allowed_callers`. No program runs here, so the model calls every tool itself.
DIRECT_CALLS = Reported("direct", harmless=[["direct"], []])


# A built-in tool's type is one of these, often with a version after it.
_BUILTIN_KINDS = (
    "apply_patch",
    "bash",
    "code_execution",
    "code_interpreter",
    "computer",
    "file_search",
    "image_generation",
    "local_shell",
    "mcp",
    "memory",
    "shell",
    "text_editor",
    "tool_search",
    "web_fetch",
    "web_search",
)
# A custom tool takes free text. The model is shown it as a function with one string.
CUSTOM_TOOL_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
}


def tool_use(
    tools: Sequence[Tool],
    mode: ToolMode,
    *,
    parallel: bool,
    name: str | None = None,
    allowed: Sequence[str] | None = None,
) -> ToolUse | None:
    """Say which tools the model may or must call. None if there are none.

    `name` is the tool that must be called. `allowed` narrows those that may be.
    """
    if name is not None:
        _check_declared([name], tools)
    declared = len(tools)
    if allowed is not None:
        _check_declared(allowed, tools)
        allowed_names = set(allowed)
        tools = [tool for tool in tools if tool.name in allowed_names]
    if tools:
        return ToolUse(tools, mode, name, parallel, narrowed=len(tools) < declared)
    if mode == "required":
        raise ApiError("tool_choice requires a call, but there are no tools.", param="tool_choice")
    return None


def left_out(tool_types: Iterable[str]) -> dict[str, object]:
    """Entries for `Task.adjusted` that report built-in tools as omitted. None repeats a client's text."""
    return {f"tools.{_builtin_kind(tool_type)}": "omitted" for tool_type in tool_types}


def cannot_force(tool_type: str) -> ApiError:
    """The 400 for a `tool_choice` that forces a built-in tool."""
    message = f"tool_choice forces a {quoted(tool_type)} tool, which this server can't provide."
    return ApiError(f"{message} Declare a tool of your own for it, with a schema.", param="tool_choice")


def input_grammar(syntax: str | None, definition: str | None, where: str) -> InputGrammar:
    """A custom tool's grammar, from the object at `where`."""
    if syntax not in (None, "lark", "regex"):
        raise ApiError(f'{where}.syntax must be "lark" or "regex".', param=f"{where}.syntax")
    param = f"{where}.definition"
    if definition is None:
        raise ApiError(f"{param} is required.", param=param)
    return InputGrammar("regex" if syntax == "regex" else "lark", definition, param)


def custom_tool(name: str, description: str | None, grammar: InputGrammar | None) -> Tool:
    """The function that the model is shown for a custom tool. Its description ends with the grammar."""
    paragraphs = [description] if description else []
    if grammar:
        paragraphs.append(f"The input must match this {grammar.syntax} grammar:\n{grammar.definition}")
    return Tool(name, "\n\n".join(paragraphs) or None, CUSTOM_TOOL_PARAMETERS, grammar=grammar)


def input_fields(arguments: str, outcome: Outcome | None) -> dict[str, str]:
    """The `input` of a call that has ended, from the function's arguments.

    Half a script can't be told from a whole one, and a stream can't take text back. So no input is sent
    before the outcome, and a call that can't be run has none: what the model wrote stands beside it.
    """
    if outcome and outcome.is_runnable:
        return {"input": _free_text(arguments)}
    return {"input": "", "partial_arguments": arguments}


def _check_declared(names: Sequence[str], tools: Sequence[Tool]) -> None:
    declared = {tool.name for tool in tools}
    for name in names:
        if name not in declared:
            message = f"tool_choice names {quoted(name)}, which is not among the tools."
            raise ApiError(message, param="tool_choice")


def _builtin_kind(tool_type: str) -> str:
    for kind in _BUILTIN_KINDS:
        if tool_type.startswith(kind):
            return kind
    return "other"


def _free_text(arguments: str) -> str:
    """The only value, whatever its key. Any other arguments stay JSON, so that no value is dropped."""
    try:
        values = list(json.decode(arguments, type=dict[str, str]).values())
    except DecodeError:
        return arguments
    return "".join(values) if len(values) < 2 else arguments
