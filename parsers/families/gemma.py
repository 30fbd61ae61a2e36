r"""Gemma 4.

<|channel>thought\nNeed it.\n<channel|><|tool_call>call:tide{port:<|"|>Brest<|"|>,days:2}<tool_call|>
"""

from parsers.family import Family, Reasoning
from parsers.machine.markers import maybe
from parsers.machine.table import ANSWER, REASONING, START, Rule
from parsers.syntax import BareKeys, CallSyntax

GEMMA_4 = Family(
    name="gemma4",
    reasoning=Reasoning(
        opener="<|channel>thought\n",
        closer="<channel|>",
        rules={START: (Rule(("<|channel>", maybe("thought")), REASONING), Rule("<channel|>", ANSWER))},
    ),
    calls=CallSyntax(
        opener="<|tool_call>",
        before_name="call:",
        arguments=BareKeys('<|"|>'),
        closer="<tool_call|>",
    ),
    fingerprints=(("<|tool_call>", "<tool_call|>"),),
    architectures=(
        "Gemma4ForCausalLM",
        "Gemma4ForConditionalGeneration",
        "Gemma4UnifiedForConditionalGeneration",
    ),
)
