"""A model that was trained to call tools finishes a loop by its own choice, with no grammar to steer it."""

import json

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": PARAMETERS}
QUESTION = {"role": "user", "content": "What is the weather in Bergen?"}
RESULT = json.dumps({"temperature_celsius": 17, "sky": "foggy"})


def test_a_tool_loop(granite):
    fields = {
        "model": granite.model,
        "tools": [{"type": "function", "function": WEATHER}],
        "tool_choice": "auto",
        "temperature": 0,
        "max_tokens": 60,
    }
    with granite.openai.chat.completions.stream(messages=[QUESTION], **fields) as stream:
        (calling,) = stream.get_final_completion().choices
    assert calling.finish_reason == "tool_calls" and not calling.message.content
    (call,) = calling.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Bergen"})

    history = [QUESTION, calling.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    (answering,) = granite.openai.chat.completions.create(messages=history, **fields).choices
    assert answering.finish_reason == "stop" and not answering.message.tool_calls
    assert "17" in answering.message.content and "foggy" in answering.message.content
