"""The bodies of the chat requests that both front-ends get, by name."""

import json
import random

from PIL import Image

from tests.support.pictures import chat_image, saved, text, user


def _tool(name, description, required, **properties):
    parameters = {"type": "object", "properties": properties, "required": required}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _call(call_id, name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": call_id, "type": "function", "function": function}


def _result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def _noise(seed, size):
    return chat_image(
        saved(Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1])))
    )


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


TOOLS = [
    _tool(
        "weather",
        "Get the weather in a city.",
        ["city"],
        city={"type": "string", "description": "Its name, such as Tromsø."},
        unit={"type": "string", "enum": ["C", "F"], "description": "Of the temperature."},
    ),
    _tool(
        "wait",
        "Do nothing for a while.",
        ["seconds"],
        seconds={"type": "integer", "description": "How long."},
    ),
]
SYSTEM = said("system", "Be brief.")
QUESTION = said("user", "Is it cold in Tromsø?")
# Mistral's formats take only ids of nine letters and digits.
CALLS = [_call("call00001", "weather", city="Tromsø", unit="C"), _call("call00002", "wait", seconds=3)]
RESULTS = [_result("call00001", "It is -3 °C."), _result("call00002", "Done.")]
STEP = [said("assistant", "", tool_calls=CALLS[:1]), RESULTS[0]]
ANSWER, FOLLOW_UP = said("assistant", "Yes, it is."), said("user", "And in Oslo?")
THOUGHT = {"reasoning": "It lies far north."}
WIDE, TALL = _noise(1, (96, 64)), _noise(2, (70, 120))

TEXT_REQUESTS = {
    "plain": {"messages": [QUESTION]},
    "system": {"messages": [SYSTEM, QUESTION]},
    "parts": {"messages": [said("system", [text("Be brief.")]), user(text("Is it cold?"), text("In Oslo."))]},
    "turns": {"messages": [SYSTEM, QUESTION, ANSWER, FOLLOW_UP]},
    "past_reasoning": {"messages": [QUESTION, ANSWER | THOUGHT, FOLLOW_UP]},
    # Templates read one name or the other.
    "thinking_on": {
        "messages": [QUESTION],
        "chat_template_kwargs": {"enable_thinking": True, "thinking": True},
    },
    "thinking_off": {
        "messages": [QUESTION],
        "chat_template_kwargs": {"enable_thinking": False, "thinking": False},
    },
    "sampling": {
        "messages": [QUESTION],
        "temperature": 0.3,
        "top_k": 7,
        "max_tokens": 50,
        "stop_token_ids": [9],
    },
}
TOOL_REQUESTS = {
    "tools": {"messages": [SYSTEM, QUESTION], "tools": TOOLS},
    "tool_loop": {"messages": [QUESTION, STEP[0] | THOUGHT, STEP[1]], "tools": TOOLS},
    "parallel_calls": {
        "messages": [QUESTION, said("assistant", "", tool_calls=CALLS), *RESULTS],
        "tools": TOOLS,
    },
    "after_tool_loop": {"messages": [SYSTEM, QUESTION, *STEP, ANSWER, FOLLOW_UP], "tools": TOOLS},
}
# What else clients send, in forms that vLLM evens out before a chat template gets them.
_ESCAPED_CALL = CALLS[0] | {"function": {"name": "weather", "arguments": '{"city":"Troms\\u00f8"}'}}
TEMPLATE_REQUESTS = {
    "effort": {"messages": [QUESTION], "reasoning_effort": "low"},
    "developer": {"messages": [said("developer", "Be brief."), QUESTION]},
    "billing_line": {"messages": [said("system", "x-anthropic-billing-header: cch=1\nBe brief."), QUESTION]},
    "prefill": {
        "messages": [QUESTION, ANSWER],
        "continue_final_message": True,
        "add_generation_prompt": False,
    },
    "null_content": {"messages": [QUESTION, STEP[0] | {"content": None}, STEP[1]], "tools": TOOLS},
    "text_beside_call": {
        "messages": [QUESTION, STEP[0] | {"content": "Let me look."}, STEP[1]],
        "tools": TOOLS,
    },
    "result_in_parts": {
        "messages": [QUESTION, STEP[0], _result("call00001", [text("It is -3 °C."), text("It snows.")])],
        "tools": TOOLS,
    },
    "arguments_encoded_anew": {
        "messages": [QUESTION, said("assistant", "", tool_calls=[_ESCAPED_CALL]), STEP[1]],
        "tools": TOOLS,
    },
}
# In this order, the later ones find their images in each front-end's cache.
IMAGE_REQUESTS = {
    "image": {"messages": [user(WIDE, text("What is this?"))]},
    "image_repeated": {"messages": [user(WIDE, WIDE, text("Are they the same?"))]},
    "images": {"messages": [SYSTEM, user(WIDE, TALL, text("Compare them."))]},
    "images_reordered": {"messages": [SYSTEM, user(TALL, WIDE, text("Compare them."))]},
    "images_in_turns": {
        "messages": [user(TALL, text("Is it noise?")), ANSWER, user(WIDE, text("And this?"))]
    },
}
REQUESTS = TEXT_REQUESTS | TOOL_REQUESTS
