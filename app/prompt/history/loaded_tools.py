"""Write each tool that was loaded during a conversation at the message that loaded it.

The list of tools stands at the top of a prompt, so adding to it would make the engine compute the whole
history again. A tool goes there only if no message loads it, as when that message has been trimmed away.
"""

import json
from collections.abc import Sequence

from msgspec.structs import replace

from app.json_types import JsonObject
from app.prompt.chat_messages import (
    Conversation,
    Message,
    Part,
    TextPart,
    Tool,
    ToolReference,
    opening_length,
    text_of,
)
from app.prompt.history.adapt import tool_dict
from app.prompt.prompt_limits import count_step
from app.prompt.template.capabilities import LoadingForm
from app.prompt.tokens.escaping import Escaper

# Around definitions that have to be written as text, and after them. The wording matters: without the tags,
# or without the sentence, granite-4.0-350m mostly takes them for the answer to its question.
TOOL_TAGS = ("<tools>", "</tools>")
_INVITATION = "If one of these fits, make a tool call to it."


def place_tools(conversation: Conversation) -> Conversation:
    """The conversation with only the top's tools in `tools`, and in each message the definitions to write.

    A definition that the prompt has already is not repeated. A message that then says nothing is left out.
    """
    if not any(message.loaded_tools for message in conversation.messages):
        return conversation
    tools = {tool.name: tool for tool in conversation.tools}
    shown = _top_tools(conversation.messages, tools)
    top = list(shown.values())
    messages = []
    opening = opening_length(conversation.messages)
    for position, message in enumerate(conversation.messages):
        if message.loaded_tools:
            new = [] if position < opening else _not_yet_shown(message, tools, shown)
            if not (new or message.content or message.role == "tool"):
                continue
            message = replace(message, loaded_tools=new)
        messages.append(message)
    return replace(conversation, messages=messages or [Message("user", "")], tools=top)


def _top_tools(messages: Sequence[Message], tools: dict[str, Tool]) -> dict[str, Tool]:
    """The tools for the top of the prompt, by name."""
    # For each deferred tool, the first message that loads it. Opening instructions are part of the top.
    places: dict[str, int | None] = {}
    # The tools whose latest definition was in a message that is gone.
    outdated = set()
    opening = opening_length(messages)
    for position, message in enumerate(messages):
        for loaded in message.loaded_tools:
            count_step()
            tool = tools.get(loaded if isinstance(loaded, str) else loaded.name)
            if tool is None or not tool.deferred:
                continue
            places.setdefault(tool.name, None if position < opening else position)
            if isinstance(loaded, Tool) and loaded.parameters != tool.parameters:
                outdated.add(tool.name)
            elif isinstance(loaded, Tool):
                outdated.discard(tool.name)
    top = {name: tool for name, tool in tools.items() if places.get(name) is None or name in outdated}
    if top or not tools:
        return top
    # Without any tool, a template doesn't tell the model how to write a call.
    first = next(iter(places.values()))
    return {name: tools[name] for name, position in places.items() if position == first}


def _not_yet_shown(message: Message, tools: dict[str, Tool], shown: dict[str, Tool]) -> list[Tool]:
    """The message's definitions that are news to the model. They are added to `shown`."""
    new = []
    for loaded in message.loaded_tools:
        count_step()
        tool = shown.get(loaded) or tools.get(loaded) if isinstance(loaded, str) else loaded
        if tool is None or tool.name not in tools:
            continue
        if tool.name not in shown or _definition(shown[tool.name]) != _definition(tool):
            shown[tool.name] = tool
            new.append(tool)
    return new


def _definition(tool: Tool) -> tuple[str | None, JsonObject | None]:
    return tool.description, tool.parameters


def write_loaded_tools(
    messages: list[Message], top: list[JsonObject], form: LoadingForm, escaper: Escaper
) -> tuple[list[Message], list[JsonObject]]:
    """The messages with the definitions that `place_tools` left in them, and any tools that they refer to.

    The template must get those beside the `top` ones. Definitions come from a search, so they are escaped as
    a tool's result is.
    """
    if not any(message.loaded_tools for message in messages):
        return messages, []
    written: list[Message] = []
    referenced: list[JsonObject] = []
    names = {tool["function"]["name"] for tool in top}
    # For a system message, which must not come between the results of one step.
    waiting: list[JsonObject] = []
    for message in messages:
        if waiting and message.role != "tool":
            written.append(Message("system", "", extra={"tools": waiting}))
            waiting = []
        if not message.loaded_tools:
            written.append(message)
            continue
        count_step()
        tools = [tool_dict(tool) for tool in message.loaded_tools if isinstance(tool, Tool)]
        tools = escaper.for_results.json(tools)
        if form is LoadingForm.SYSTEM_MESSAGE:
            waiting += tools
            if message.content or message.role == "tool":
                written.append(message)
        elif references := _as_references(message, tools, form, names):
            referenced += map(_deferred, tools)
            names.update(tool["function"]["name"] for tool in tools)
            written.append(replace(message, content=references))
        else:
            lines = [TOOL_TAGS[0], *map(_line, tools), TOOL_TAGS[1], _INVITATION]
            written.append(_with_text(message, "\n".join(lines)))
    if waiting:
        written.append(Message("system", "", extra={"tools": waiting}))
    return written, referenced


def _as_references(
    message: Message, tools: list[JsonObject], form: LoadingForm, taken: set[str]
) -> list[Part] | None:
    """A result's content with a reference to each tool. None if the template can't be given that."""
    if form is LoadingForm.TEXT or message.role != "tool" or not isinstance(message.content, str):
        return None
    names = [tool["function"]["name"] for tool in tools]
    # A name can stand for only one definition.
    if len(set(names) - taken) < len(names):
        return None
    references: list[Part] = [ToolReference(_line(tool), tool["function"]["name"]) for tool in tools]
    if message.content in ("", "\n".join(names)):
        return references
    return [TextPart(message.content), *references] if form is LoadingForm.REFERENCES_AFTER_TEXT else None


def _deferred(tool: JsonObject) -> JsonObject:
    return {**tool, "function": {**tool["function"], "defer_loading": True}, "defer_loading": True}


def _line(tool: JsonObject) -> str:
    return json.dumps(tool, ensure_ascii=False)


def _with_text(message: Message, text: str) -> Message:
    if isinstance(message.content, list):
        return replace(message, content=[*message.content, TextPart(text)])
    return replace(message, content=f"{text_of(message.content)}\n\n{text}" if message.content else text)
