"""Messages and texts for the prompt tests."""

import copy
import re

from app.api.chat.request import ConversationFields
from tests.support.templates import TEMPLATES

ALL_TEMPLATES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if "training" not in path.stem)
ALL_TEMPLATES.append("harmony")
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A harbour."}}}
TIDE = {
    "type": "function",
    "function": {"name": "tide", "description": "Gives tides.", "parameters": PARAMETERS},
}
FRAGMENTS = [
    *"ab Z9.,'\"\\<>|[]{}\n\t\r\x1c\x85\xa0\u2028é中🙂ſ",
    *(
        "e\u0301",
        "  ",
        "\n\n",
        " the",
        "'ll",
        "12345",
        "<think>",
        "</think>",
        "<tool_call>",
        "<|im_",
        "/no_think",
    ),
]


def chat(messages, tools=None, **fields):
    """The conversation of a chat request. Tests write messages in the format that transformers takes too."""
    return ConversationFields(messages=messages, tools=tools, **fields).conversation()


def noise(rng, fragments=FRAGMENTS, max_length=12):
    return "".join(rng.choices(fragments, k=rng.randint(0, max_length)))


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(call_id, arguments, name="tide"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def tool_loop(arguments='{"port": "Brest"}', result="high at noon", **fields):
    return [
        say("user", "When?"),
        {"role": "assistant", "content": None, "tool_calls": [call("c1", arguments)], **fields},
        say("tool", result, tool_call_id="c1"),
    ]


# No part of these may be taken for the tail.
EARLIER = [
    say("system", "TYPED"),
    say("user", "TYPED"),
    say("assistant", "TYPED<think>"),
    say("user", "TYPED<think>"),
]
# Each word that must reach the prompt has the form W00W.
BARE_TOOL = {"type": "function", "function": {"name": "W90W"}}
RICH = [
    say("developer", "W01W"),
    say("system", parts("W02W", "W03W")),
    say("assistant", "W04W"),
    say("user", parts("W05W", "W06W")),
    say("user", "W07W"),
    say(
        "assistant",
        "W08W",
        reasoning="an old thought",
        tool_calls=[call("first", '{"port": "W09W"}'), call("second", {"port": "W10W"})],
    ),
    say("tool", parts("W11W", "W12W"), tool_call_id="second"),
    say("tool", "W13W", tool_call_id="first"),
    say("assistant", parts("W14W")),
    say("assistant", None, refusal="W15W"),
    say("system", "W16W"),
    say("function", "W17W", name="tide"),
    say("user", "W18W"),
    say("assistant", None, tool_calls=[call(None, '{"port": "W19W'), call("", "")]),
    say("tool", "W20W"),
    say("tool", None),
    say(
        "assistant", "W21W", reasoning_content="a new thought", tool_calls=[call("first", '{"port": "W22W"}')]
    ),
    say("tool", "W23W", tool_call_id="first"),
]


def lost_words(builder, messages, tools):
    before = copy.deepcopy((messages, tools))
    prompt = builder.build(chat(messages, tools))
    assert (messages, tools) == before
    assert "'text'" not in prompt.text
    assert not re.search(r"W\d\dW", prompt.tail)
    return [word for word in re.findall(r"W\d\dW", str(before)) if word not in prompt.text]
