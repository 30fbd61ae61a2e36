"""Messages and tools as the dicts that templates read, which have the shape of OpenAI's chat API."""

import json
from collections.abc import Iterable

from app.json_types import JsonObject
from app.prompt.messages import Content, HistoryCall, Message, Tool, text_of
from app.prompt.template.capabilities import ArgumentForm, TemplateCapabilities


def message_dicts(messages: Iterable[Message], capabilities: TemplateCapabilities) -> list[JsonObject]:
    return [_message_dict(message, capabilities) for message in messages]


def tool_dict(tool: Tool) -> JsonObject:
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
    if capabilities.needs_reasoning and message.role == "assistant":
        result.setdefault("reasoning_content", "")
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
        if role in capabilities.parts_roles:
            return [{"type": "text", "text": part.text} for part in content]
        content = text_of(content)
    if role in capabilities.string_roles:
        return content
    return [{"type": "text", "text": content}]


def _call_dict(call: HistoryCall, form: ArgumentForm | None) -> JsonObject:
    arguments: JsonObject | str = call.arguments
    if form is ArgumentForm.TEXT:
        arguments = call.arguments_text or json.dumps(call.arguments, ensure_ascii=False)
    elif form is ArgumentForm.EITHER:
        arguments = call.arguments_text or call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
