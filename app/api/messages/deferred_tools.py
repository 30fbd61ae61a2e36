"""Decide which tools of a Messages request the model is shown, now that some have `defer_loading`.

Such a tool waits until a `tool_reference` or a `tool_addition` loads it. But it must not wait for good, and
nothing marks a client's own search among its tools. So tools are deferred only if the history has loaded one,
or if a tool's name or description speaks of finding tools. Otherwise all are shown, which is reported.
"""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from app.api.fields.content_parts import ContentReader
from app.api.messages.history import MessagesTool, read_tool
from app.prompt import Message, Tool

_FINDING = "(?:search|find|load|discover|look.?up|fetch|retriev)"
# As in `ToolSearch` and `find_tools`.
_SEARCH_NAME = re.compile(
    f"(?:tool|function)s?.?{_FINDING}|{_FINDING}.*(?:tools|functions)|{_FINDING}.?tool", re.I
)
# As in "Searches the catalogue for tools".
_SEARCH_DESCRIPTION = re.compile(
    rf"\b{_FINDING}[^.]{{0,80}}\b(?:tools?|functions|capabilities)\b|\btool.?(?:search|reference)", re.I
)
# How much of a description says what the tool is for.
_DESCRIPTION_START = 300


def shown_tools(
    declared: Sequence[MessagesTool],
    all_tools: Sequence[MessagesTool],
    messages: Sequence[Message],
    forced: str | None,
    reader: ContentReader,
) -> list[Tool]:
    """The tools that the model is shown: all but the built-in ones, and those that wait to be loaded.

    `all_tools` has those that messages define too. `forced` is the name in `tool_choice`.
    """
    loaded = {
        tool if isinstance(tool, str) else tool.name for message in messages for tool in message.loaded_tools
    }
    at_top = {tool.name for tool in declared if not tool.defer_loading}
    deferred = {tool.name for tool in declared if tool.defer_loading and not tool.builtin_type}
    if deferred and not _can_load(declared, has_loaded=bool(loaded & deferred)):
        at_top |= deferred
        reader.adjusted["tools.defer_loading"] = "false"
    tools = [read_tool(tool, f"tools[{at}]") for at, tool in enumerate(all_tools) if not tool.builtin_type]
    return [
        tool if tool.name in at_top else replace(tool, deferred=True)
        for tool in tools
        if tool.name in at_top or tool.name in loaded or tool.name == forced or tool.name not in deferred
    ]


def _can_load(declared: Sequence[MessagesTool], *, has_loaded: bool) -> bool:
    """Whether the client loads tools itself, and doesn't count on the search that Anthropic runs."""
    if any((tool.builtin_type or "").startswith("tool_search") for tool in declared):
        return False
    return has_loaded or any(map(_is_search, declared))


def _is_search(tool: MessagesTool) -> bool:
    if tool.defer_loading or tool.builtin_type:
        return False
    description = (tool.description or "")[:_DESCRIPTION_START]
    return bool(_SEARCH_NAME.search(tool.name or "") or _SEARCH_DESCRIPTION.search(description))
