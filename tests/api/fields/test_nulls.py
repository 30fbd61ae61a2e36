"""In every object of every protocol's request, null gives the task that leaving the key out gives."""

import copy

import pytest
from pydantic import ValidationError

from app.api.chat.request import ChatRequest
from app.api.completions.request import CompletionRequest
from app.api.messages.request import MessagesRequest
from app.api.responses.request import ResponsesRequest
from app.errors import ApiError

SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "default": None}}}
# Under these keys is the client's own data.
DATA = ("parameters", "input_schema", "schema", "arguments")
TEXT = {"type": "text", "text": "Hi."}
NAMED = {"type": "function", "function": {"name": "tide"}}
FORMAT = {"type": "json_schema", "name": "x", "schema": SCHEMA, "strict": True}
CUSTOM = {
    "type": "custom",
    "custom": {
        "name": "patch",
        "format": {"type": "grammar", "grammar": {"syntax": "regex", "definition": "a"}},
    },
}
CALLS = [
    {"id": "a", "type": "function", "function": {"name": "tide", "arguments": "{}"}},
    {"id": "b", "type": "custom", "custom": {"name": "patch", "input": "x", "arguments": "y"}},
]
CHAT = {
    "messages": [
        {"role": "user", "content": [TEXT], "name": "Ann", "prefix": True},
        {"role": "assistant", "content": "So.", "reasoning": "Hm.", "tool_calls": CALLS},
        {"role": "tool", "content": "Noon.", "tool_call_id": "a"},
    ],
    "tools": [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA, "x": 1}, "y": 1}],
    "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}},
    "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}},
    "thinking": {"type": "enabled"},
    "reasoning": {"effort": "low", "exclude": True},
}
RESPONSES = {
    "input": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi."}]},
        {"type": "reasoning", "content": [TEXT], "summary": [TEXT]},
        {"type": "function_call", "call_id": "a", "name": "tide", "namespace": "sea", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "Noon."},
    ],
    "tools": [
        {"type": "namespace", "name": "sea", "tools": [{"type": "function", "name": "tide", "strict": True}]},
        {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": "regex", "definition": "a"},
        },
    ],
    "tool_choice": {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "custom", "name": "patch"}],
    },
    "text": {"format": FORMAT, "verbosity": "low"},
    "reasoning": {"effort": "low", "summary": "auto"},
}
MESSAGES = {
    "max_tokens": 9,
    "system": [TEXT],
    "messages": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "tide", "input": "{}"}]},
        {"role": "user", "content": [{"type": "tool_result", "content": [TEXT], "is_error": True}]},
    ],
    "tools": [{"type": "custom", "name": "tide", "description": "Tides.", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "tide", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 5, "display": "omitted"},
    "output_config": {"effort": "low", "format": FORMAT},
}
BODIES = {
    "chat": (ChatRequest, CHAT),
    "chat, unknown thinking key": (ChatRequest, {"messages": CHAT["messages"], "thinking": {"other": 1}}),
    "chat, named tool": (ChatRequest, CHAT | {"tool_choice": NAMED}),
    "chat, custom tool": (ChatRequest, CHAT | {"tools": [CUSTOM], "tool_choice": CUSTOM}),
    "completions": (CompletionRequest, {"prompt": "a", "best_of": 1, "structured_outputs": {"regex": "a"}}),
    "responses": (ResponsesRequest, RESPONSES),
    "responses, reference": (ResponsesRequest, {"input": [{"id": "msg_1", "status": "completed"}]}),
    "messages": (MessagesRequest, MESSAGES),
}


def fields(value):
    """Each object of the protocol, with each of its keys."""
    if isinstance(value, list):
        for member in value:
            yield from fields(member)
    elif isinstance(value, dict):
        for key in list(value):
            yield value, key
            if key not in DATA:
                yield from fields(value[key])


def outcome(model, body):
    try:
        return model.model_validate(copy.deepcopy(body)).task()
    except ValidationError:
        return "invalid"
    except ApiError as error:
        return error.message


@pytest.mark.parametrize("name", BODIES)
def test_null_means_absent(name):
    model, body = copy.deepcopy(BODIES[name])
    assert outcome(model, body) != "invalid"
    for parent, key in fields(body):
        value = parent.pop(key)
        absent = outcome(model, body)
        parent[key] = None
        assert outcome(model, body) == absent, (parent, key)
        parent[key] = value


def test_a_schema_keeps_its_nulls():
    (tool,) = ChatRequest(messages=CHAT["messages"], tools=CHAT["tools"]).task().tools.tools
    assert tool.parameters == SCHEMA
