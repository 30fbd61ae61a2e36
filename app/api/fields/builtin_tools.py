"""Tools that a provider defines or runs itself. No model here knows them, so they are left out."""

from collections.abc import Iterable

from app.api.fields.quoting import quoted
from app.errors import ApiError

# A tool's type is one of these, often with a version after it.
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


def left_out(tool_types: Iterable[str]) -> dict[str, object]:
    """Entries for `Task.adjusted`, which never repeats a client's own text."""
    return {f"tools.{_builtin_kind(tool_type)}": "omitted" for tool_type in tool_types}


def cannot_force(tool_type: str) -> ApiError:
    message = f"tool_choice forces a {quoted(tool_type)} tool, which this server can't provide."
    return ApiError(f"{message} Declare a tool of your own for it, with a schema.", param="tool_choice")


def _builtin_kind(tool_type: str) -> str:
    for kind in _BUILTIN_KINDS:
        if tool_type.startswith(kind):
            return kind
    return "other"
