"""Granite 3.x. Granite 4.0 and 4.1 write Hermes JSON, and 4.2 writes Nemotron's format.

<think>Easy.</think><response>Four.</response>
<|tool_call|>[{"name": "tide", "arguments": {"port": "Brest"}}]
"""

from parsers.family import Family, Reasoning
from parsers.machine.markers import BLANKS, END, GAP, Either, Marker
from parsers.machine.table import ANSWER, REASONING, START, Rule
from parsers.syntax import json_array

_ROLE = "<|start_of_role|>"
_NAMES = {"reasoning_parsers": ("granite",), "tool_call_parsers": ("granite",)}


def _phrase(subject: str) -> Marker:
    return (Either("Here is", "Here's"), f" my {subject}:", BLANKS)


GRANITE_3 = Family(
    name="granite3",
    # The response tags are markup only around an answer that follows reasoning.
    reasoning=Reasoning(
        rules={
            REASONING: (Rule(("</think>", GAP, "<response>"), "response"),),
            "response": (Rule(("</response>", GAP, END), ANSWER),),
        }
    ),
    calls=json_array("<|tool_call|>", "<tool_call>"),
    fingerprints=((_ROLE, "<|tool_call|>"), (_ROLE, "<tool_call>")),
    reasoning_signs=("<think>",),
    reasoning_parsers=("granite",),
    tool_call_parsers=("granite",),
)

GRANITE_3_2 = GRANITE_3.variant(
    "granite3_2",
    reasoning=Reasoning(
        opener="Here is my thought process:",
        closer="Here is my response:",
        rules={
            START: (Rule(_phrase("thought process"), REASONING),),
            REASONING: (Rule(_phrase("response"), ANSWER),),
        },
    ),
    fingerprints=((_ROLE, "Here is my thought process"),),
    reasoning_signs=(),
    **_NAMES,
)
