"""LFM2 and LFM2.5. Several of their templates list tools but write no calls, so nothing can be derived.

<think>Need it.</think><|tool_call_start|>[tide(port="Brest"), moon(days=2)]<|tool_call_end|>
"""

from parsers.family import Family, Reasoning
from parsers.syntax import CallSyntax, Keywords

_START = "<|tool_call_start|>"

LFM_2 = Family(
    name="lfm2",
    reasoning=Reasoning(),
    calls=CallSyntax(
        section_opener=f"{_START}[",
        arguments=Keywords(),
        separator=", ",
        section_closer="]<|tool_call_end|>",
        also={"section_opener": (f"{_START}\n[", _START), "section_closer": ("]\n<|tool_call_end|>",)},
    ),
    architectures=("Lfm2ForCausalLM", "Lfm2MoeForCausalLM", "Lfm2VlForConditionalGeneration"),
    reasoning_signs=("<think>", "</think>"),
)
