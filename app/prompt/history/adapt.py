"""Adapt a history so that a template renders all of it, and make the dicts that the template reads.

Only what the template lacks a capability for is changed, and each change stays where its message was. A late
system message, for instance, never moves to the front: that would change the prompt from its first tokens on,
and the engine would have to compute the whole history again.
"""

import json
from collections.abc import Iterable
from itertools import groupby, pairwise

from msgspec.structs import replace

from app.json_types import JsonObject
from app.prompt.chat_messages import (
    INSTRUCTION_ROLES,
    RAW_ARGUMENTS,
    Content,
    HistoryCall,
    Message,
    Part,
    Role,
    Tool,
    ToolReference,
    joined,
    opening_length,
    text_of,
)
from app.prompt.history.past_calls import fit_calls
from app.prompt.template.capabilities import ArgumentForm, TemplateCapabilities
from app.prompt.tools.tool_fitting import with_optional_fields
from parsers import Family
from parsers.family import Reasoning

# Around late instructions that have to be sent as a user's text.
NOTE_TAGS = ("<system_message>", "</system_message>")


def adapt_history(
    messages: list[Message], tools: list[JsonObject], capabilities: TemplateCapabilities, family: Family
) -> tuple[list[Message], list[JsonObject]]:
    """The messages and the tools to give the template."""
    if tools and not capabilities.tools:
        messages = _with_instructions(messages, _describe_tools(tools, family))
        tools = []
    elif not capabilities.bare_tools:
        tools = [with_optional_fields(tool) for tool in tools]
    messages = _fit_instructions(_with_summary_answered(messages), capabilities)
    block = family.reasoning or Reasoning()
    messages = _with_one_block(messages, capabilities, block)
    messages = fit_calls(messages, capabilities, family)
    messages = _close_steps(messages, capabilities)
    messages = _join_repeated_roles(messages, capabilities)
    messages = _fit_opening(messages, tools, capabilities)
    return _keep_system_in_sight(messages, capabilities), tools


# Instructions


def _with_instructions(messages: list[Message], text: str) -> list[Message]:
    """Add text to the opening instructions."""
    added = Message("system", text)
    if messages[0].role in INSTRUCTION_ROLES:
        return [joined([messages[0], added]), *messages[1:]]
    return [added, *messages]


def _fit_instructions(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """Give system and developer messages roles and places in which the template renders them."""
    opening = messages[: opening_length(messages)]
    late_roles = _late_roles(capabilities) if opening or capabilities.late_without_opening else {}
    rest = _fit_late(messages[len(opening) :], late_roles, capabilities)
    if not opening:
        return rest
    if not (capabilities.several_developers or (capabilities.developer and len(opening) == 1)):
        opening = [replace(message, role="system") for message in opening]
    if not capabilities.system:
        return _in_question(joined(opening), rest, 0)
    if capabilities.several_systems:
        return opening + rest
    return [joined(opening), *rest]


def _keep_system_in_sight(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """Move the system message into the last question, if the template would drop it otherwise.

    Some templates print it with the last question, and only if that comes last. The text is put where the
    template had it when that question was asked.
    """
    if (
        capabilities.system_in_steps
        or messages[0].role != "system"
        or messages[-1].role in ("user", "system")
    ):
        return messages
    system, *rest = messages
    questions = [position for position, message in enumerate(rest) if message.role == "user"]
    return _in_question(system, rest, max(questions, default=0))


def _in_question(instructions: Message, messages: list[Message], position: int) -> list[Message]:
    """Put instructions at the start of the user's message at `position`, or make them such a message."""
    instructions = replace(instructions, role="user")
    before, after = messages[:position], messages[position:]
    if after and after[0].role == "user":
        return [*before, joined([instructions, after[0]]), *after[1:]]
    return [*before, instructions, *after]


def _late_roles(capabilities: TemplateCapabilities) -> dict[Role, Role]:
    """The role in which the template takes late instructions of each role."""
    roles: dict[Role, Role] = {}
    if capabilities.late_system:
        roles = {"system": "system", "developer": "system"}
    if capabilities.late_developer:
        roles["developer"] = "developer"
    return roles


def _fit_late(
    messages: list[Message], roles: dict[Role, Role], capabilities: TemplateCapabilities
) -> list[Message]:
    """Keep each late instruction in its place: in one of `roles`, or else as a note."""
    fitted: list[Message] = []
    # The notes to add to the result at each position.
    notes: dict[int, list[Message]] = {}
    for message in messages:
        if message.role not in INSTRUCTION_ROLES:
            fitted.append(message)
            continue
        after_result = fitted[-1].role == "tool"
        if message.role in roles and (capabilities.system_after_result or not after_result):
            fitted.append(replace(message, role=roles[message.role]))
        elif after_result and not capabilities.user_within_steps:
            notes.setdefault(len(fitted) - 1, []).append(_note(message))
        else:
            fitted.append(_note(message))
    for position, added in notes.items():
        fitted[position] = joined([fitted[position], *added])
    return fitted


def _note(instructions: Message) -> Message:
    return Message("user", "\n".join([NOTE_TAGS[0], text_of(instructions.content), NOTE_TAGS[1]]))


def _describe_tools(tools: list[JsonObject], family: Family) -> str:
    """System text for a template that renders no tools."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    call_id = family.repair_call_id("call_0", "function_name", 0)
    sample = family.write_calls([("function_name", {"parameter_name": "value"}, call_id)])
    return f"You can call these functions:\n{listing}\n\nTo call one, write:\n{sample}"


# Turns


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
        has_field = message.reasoning is not None or capabilities.required_reasoning_key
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


def _with_summary_answered(messages: list[Message]) -> list[Message]:
    """Put an answer between a summary and the next question. Small models read only the last of the two."""
    turns = (at for at, message in enumerate(messages) if message.role not in INSTRUCTION_ROLES)
    for position, following in pairwise(turns):
        if messages[position].role != "user":
            break
        if messages[position].is_summary and messages[following].role == "user":
            return [*messages[: position + 1], Message("assistant", "Understood."), *messages[position + 1 :]]
    return messages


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
    """The key by which neighbours are joined. A message with calls is never joined to another."""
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
    """Whether the template needs a user message before these turns."""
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


# The dicts that a template reads


def message_dicts(messages: Iterable[Message], capabilities: TemplateCapabilities) -> list[JsonObject]:
    """The messages in the format that the template reads."""
    return [_message_dict(message, capabilities) for message in messages]


def tool_dict(tool: Tool) -> JsonObject:
    """A tool as templates read it, with the client's order of keys."""
    layout = tool.as_sent or {"type": "function", "function": {}}
    fields = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        "strict": tool.strict,
    }
    present = {key: value for key, value in fields.items() if value is not None}
    # A key that the layout has keeps its place.
    return {**layout, "function": {**layout["function"], **present}}


def _message_dict(message: Message, capabilities: TemplateCapabilities) -> JsonObject:
    if message.tool_calls:
        result = _calling_message_dict(message, capabilities)
    elif message.content and isinstance(message.content, str) and message.role in capabilities.string_roles:
        result = {"role": message.role, "content": message.content}
    else:
        result = {
            "role": message.role,
            "content": _content(_not_empty(message, capabilities), message.role, capabilities),
        }
    if message.name is not None:
        result["name"] = message.name
    if message.call_id is not None:
        result["tool_call_id"] = message.call_id
    if message.reasoning is not None and not capabilities.refuses_reasoning:
        # transformers offers the reasoning under these two names.
        result["reasoning_content"] = result["thinking"] = message.reasoning
        if capabilities.reasoning_field:
            result[capabilities.reasoning_field] = message.reasoning
    if message.role == "tool":
        result["role"] = capabilities.result_role
    if message.extra:
        result |= message.extra
    if capabilities.required_reasoning_key and message.role == "assistant":
        result.setdefault(capabilities.required_reasoning_key, "")
    return result


def _not_empty(message: Message, capabilities: TemplateCapabilities) -> Content:
    """A message's content, or its stand-in if there is none and the template refuses that.

    Clients resend an answer that was interrupted or cut in its reasoning. This is the last step before the
    template, so a prefill has been extended by now, and never gets a stand-in.
    """
    content, stand_in = message.content or "", capabilities.empty_content.get(message.role)
    if not stand_in or (message.reasoning and capabilities.reasoning_alone):
        return content
    is_empty = not content if isinstance(content, str) else not any(part.text for part in content)
    return stand_in if is_empty else content


def _calling_message_dict(message: Message, capabilities: TemplateCapabilities) -> JsonObject:
    result: JsonObject = {"role": message.role, "content": message.content}
    wants_null = capabilities.blank_content == {"content": None}
    if message.content is None or (message.content == "" and wants_null):
        result = {"role": message.role, **capabilities.blank_content}
    if result.get("content") is not None:
        result["content"] = _content(result["content"], message.role, capabilities)
    result["tool_calls"] = [_call_dict(call, capabilities.arguments) for call in message.tool_calls]
    return result


def _content(content: Content, role: str, capabilities: TemplateCapabilities) -> str | list[JsonObject]:
    """The content in the form that it came in, unless the template takes only the other."""
    if not isinstance(content, str):
        if role in capabilities.parts_roles or (content and isinstance(content[-1], ToolReference)):
            return [_part_dict(part) for part in content]
        content = text_of(content)
    if role in capabilities.string_roles:
        return content
    return [{"type": "text", "text": content}]


def _part_dict(part: Part) -> JsonObject:
    if isinstance(part, ToolReference):
        return {"type": "tool_reference", "name": part.name}
    return {"type": "text", "text": part.text}


def _call_dict(call: HistoryCall, form: ArgumentForm | None) -> JsonObject:
    arguments: JsonObject | str = call.arguments
    if form is ArgumentForm.TEXT:
        arguments = call.arguments_text or json.dumps(call.arguments, ensure_ascii=False)
    elif form is ArgumentForm.EITHER and call.arguments_text and RAW_ARGUMENTS in call.arguments:
        # Sound arguments stay an object, as in vLLM: clients encode them anew, each in its own way.
        arguments = call.arguments_text
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
