"""Further chat requests, for what a renderer's code reads and a chat template doesn't."""

import base64
import io
import random
import wave
from dataclasses import replace

from tests.support.pictures import text
from tests.system.differential.chat_requests import QUESTION, STEP, TOOLS, WIDE, said
from tests.system.differential.comparison import assert_same
from tests.system.differential.front_ends import Sent

_ASKED = {"messages": [QUESTION], "tools": TOOLS}
_SCHEMA = {"type": "object", "properties": {"cold": {"type": "boolean"}}, "required": ["cold"]}

CHOICE_REQUESTS = {
    "no_call": _ASKED | {"tool_choice": "none"},
    "some_call": _ASKED | {"tool_choice": "required"},
    "named_call": _ASKED | {"tool_choice": {"type": "function", "function": {"name": "wait"}}},
    "one_call": _ASKED | {"parallel_tool_calls": False},
}
FORMAT_REQUESTS = {
    "json": {"messages": [QUESTION], "response_format": {"type": "json_object"}},
    "schema": {
        "messages": [QUESTION],
        "response_format": {"type": "json_schema", "json_schema": {"name": "verdict", "schema": _SCHEMA}},
    },
}
PREFILL = {
    "messages": [QUESTION, said("assistant", "It is minus 12")],
    "continue_final_message": True,
    "add_generation_prompt": False,
}
IMAGE_IN_RESULT = {
    "messages": [QUESTION, STEP[0], STEP[1] | {"content": [text("The map:"), WIDE]}],
    "tools": TOOLS,
}


class _OwnGrammar:
    """All is the same but the grammar, which is ours."""

    def check(self, front_ends, body):
        results = front_ends.ours(body), front_ends.vllms(body)
        assert {type(each) for each in results} == {Sent}, results
        assert results[0].sampling["structured_outputs"]
        without = {"structured_outputs": None}
        assert_same(front_ends, *(replace(each, sampling=each.sampling | without) for each in results))


def own_grammars(requests):
    """The differences for those of these requests that constrain the output."""
    constrained = {"some_call", "named_call", "one_call", *FORMAT_REQUESTS}
    return dict.fromkeys(constrained & requests.keys(), _OwnGrammar())


def sound(seconds):
    """A part with that much noise."""
    file = io.BytesIO()
    with wave.open(file, "wb") as clip:
        clip.setparams((1, 2, 16000, 0, "NONE", ""))
        clip.writeframes(random.Random(seconds).randbytes(32000 * seconds))
    data = base64.b64encode(file.getvalue()).decode()
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
