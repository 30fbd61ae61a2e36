"""Tools that a provider defines or runs itself. No model here knows them, so they are left out."""

from collections.abc import Iterable

from app.errors import Refusal

# A type is one of these, often with a version after it. The report never repeats a client's own text.
_KINDS = (
    *("web_search", "web_fetch", "file_search", "tool_search", "code_interpreter", "code_execution"),
    *("image_generation", "computer", "mcp", "local_shell", "shell", "bash", "apply_patch", "text_editor"),
    "memory",
)


def left_out(types: Iterable[str]) -> dict[str, object]:
    """Entries for `Task.adjusted`."""
    return {f"tools.{next(filter(each.startswith, _KINDS), 'other')}": "omitted" for each in types}


def cannot_force(tool_type: str) -> Refusal:
    message = f"tool_choice forces a {tool_type[:64]!r} tool, which this server can't provide."
    return Refusal(f"{message} Declare a tool of your own for it, with a schema.", param="tool_choice")
