import json

from app.prompt import Tool
from app.prompt.history.adapt import tool_dict
from tests.prompt.samples import chat, say


def test_a_tool_keeps_the_clients_order_and_extra_keys():
    function = {"parameters": {"properties": {}, "type": "object"}, "returns": "text", "name": "tide"}
    sent = {"function": function, "defer_loading": True, "type": "function"}
    (tool,) = chat([say("user", "Hi.")], [sent]).tools
    assert json.dumps(tool_dict(tool)) == json.dumps(sent)


def test_a_tool_from_another_protocol_gets_the_usual_shape():
    expected = '{"type": "function", "function": {"name": "tide", "description": "Tides.", "strict": true}}'
    assert json.dumps(tool_dict(Tool("tide", "Tides.", strict=True))) == expected
