"""Kimi K2, K2-Thinking and K2.5. The model writes each call's id, and the name is part of it.

Need it.</think><|tool_calls_section_begin|><|tool_call_begin|>functions.tide:0<|tool_call_argument_begin|>
{"port": "Brest"}<|tool_call_end|><|tool_calls_section_end|>
"""

from parsers.family import CallIds, Family, Reasoning
from parsers.machine.markers import DIGITS, GAP, Capture, Run, maybe
from parsers.syntax import CallSyntax

_ARGUMENTS = "<|tool_call_argument_begin|>"
_NAME = (maybe("functions."), Capture("name", Run(r"[\w.\-/@$]", 256)))

KIMI_K2 = Family(
    name="kimi_k2",
    reasoning=Reasoning(),
    calls=CallSyntax(
        section_opener="<|tool_calls_section_begin|>",
        opener="<|tool_call_begin|>",
        before_name="functions.",
        after_name=":{index}" + _ARGUMENTS,
        closer="<|tool_call_end|>",
        section_closer="<|tool_calls_section_end|>",
        head=(GAP, Capture("id", (_NAME, ":", DIGITS)), GAP, _ARGUMENTS),
    ),
    call_ids=CallIds("functions.{name}:{index}", accepted=r"functions\..+:[0-9]+"),
    fingerprints=(("<|tool_calls_section_begin|>",),),
    architectures=("KimiK25ForConditionalGeneration",),
    reasoning_signs=("<think>", "</think>"),
)
