"""Messages and texts for the prompt tests."""

from tests.support.templates import TEMPLATES

ALL_TEMPLATES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if "training" not in path.stem)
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


def noise(rng, fragments=FRAGMENTS, most=12):
    return "".join(rng.choices(fragments, k=rng.randint(0, most)))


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
