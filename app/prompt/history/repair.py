"""Reshape a history so that a template renders all of it. What the template can take is left alone."""

import json
from itertools import groupby

from msgspec.structs import replace

from app.json_types import JsonObject
from app.prompt.history.calls import fit_calls
from app.prompt.history.instructions import fit_instructions, keep_system_in_sight, with_instructions
from app.prompt.messages import INSTRUCTION_ROLES, Message, joined, text_of
from app.prompt.template.capabilities import TemplateCapabilities
from app.prompt.tools.forms import with_optional_fields
from parsers import Family
from parsers.family import Reasoning


def repair(
    messages: list[Message], tools: list[JsonObject], capabilities: TemplateCapabilities, family: Family
) -> tuple[list[Message], list[JsonObject]]:
    """The messages and the tools to give the template."""
    if tools and not capabilities.tools:
        messages = with_instructions(messages, _describe_tools(tools, family))
        tools = []
    elif not capabilities.bare_tools:
        tools = [with_optional_fields(tool) for tool in tools]
    messages = fit_instructions(messages, capabilities)
    block = family.reasoning or Reasoning()
    messages = _with_one_block(messages, capabilities, block)
    messages = fit_calls(messages, capabilities, family)
    messages = _close_steps(messages, capabilities)
    messages = _join_repeated_roles(messages, capabilities)
    messages = _fit_opening(messages, tools, capabilities)
    return keep_system_in_sight(messages, capabilities), tools


def _describe_tools(tools: list[JsonObject], family: Family) -> str:
    """System text for a template that renders no tools."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    call_id = family.repair_call_id("call_0", "function_name", 0)
    sample = family.write_calls([("function_name", {"parameter_name": "value"}, call_id)])
    return f"You can call these functions:\n{listing}\n\nTo call one, write:\n{sample}"


def _opens_block(message: Message, block: Reasoning) -> bool:
    opener = block.opener.strip()
    return bool(opener) and text_of(message.content).lstrip().startswith(opener)


def _with_one_block(
    messages: list[Message], capabilities: TemplateCapabilities, block: Reasoning
) -> list[Message]:
    """Keep a template from writing a block of reasoning before an answer that begins with its own.

    Some clients keep the block in the answer, and also send a field for it that is empty or says the same.
    """
    if not capabilities.reasoning_field:
        return messages
    fitted = messages.copy()
    for position, message in enumerate(messages):
        has_field = message.reasoning is not None or capabilities.needs_reasoning
        if message.role != "assistant" or not has_field or not _opens_block(message, block):
            continue
        text = text_of(message.content).lstrip().removeprefix(block.opener.strip())
        thought, _, answer = text.partition(block.closer.strip())
        if (message.reasoning or "").strip() not in ("", thought.strip()):
            continue
        if position == len(messages) - 1 and not message.tool_calls:
            # It may be a prefill, whose text must stay as it is.
            fitted[position] = replace(message, reasoning=None)
        else:
            fitted[position] = replace(message, reasoning=thought.strip("\n"), content=answer.lstrip("\n"))
    return fitted


def _close_steps(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """Put an empty answer between a result and a user message, if the template can't do without one."""
    if capabilities.user_after_result:
        return messages
    closed: list[Message] = []
    for message in messages:
        if message.role == "user" and closed and closed[-1].role == "tool":
            closed.append(Message("assistant", ""))
        closed.append(message)
    return closed


def _join_repeated_roles(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    if capabilities.repeated_user and capabilities.repeated_assistant:
        return messages
    must_join = {"user": not capabilities.repeated_user, "assistant": not capabilities.repeated_assistant}
    fitted = []
    for kind, run in groupby(messages, key=_kind_of_turn):
        if must_join.get(kind):
            fitted.append(joined(list(run)))
        else:
            fitted.extend(run)
    return fitted


def _kind_of_turn(message: Message) -> str:
    """A message with calls is never joined to another."""
    return "calls" if message.tool_calls else message.role


def _fit_opening(
    messages: list[Message], tools: list[JsonObject], capabilities: TemplateCapabilities
) -> list[Message]:
    """Put an empty user message after the instructions, if the template can't do without one."""
    start = 0
    while start < len(messages) and messages[start].role in INSTRUCTION_ROLES:
        start += 1
    if _needs_question(messages[start:], tools, capabilities):
        return [*messages[:start], Message("user", ""), *messages[start:]]
    return messages


def _needs_question(
    turns: list[Message], tools: list[JsonObject], capabilities: TemplateCapabilities
) -> bool:
    if turns and turns[0].role == "user":
        return False
    if not any(message.role == "user" for message in turns):
        if not capabilities.no_user or (tools and not capabilities.tools_without_question):
            return True
        if not turns:
            return False
    if tools and not capabilities.tools_before_question:
        return True
    if turns[0].tool_calls:
        return not capabilities.calls_first
    return not capabilities.assistant_first
