r"""DeepSeek R1 and V3, whose arguments stand in a code fence, and V3.1.

Need it.</think><｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tide<｜tool▁sep｜>{"port": "Brest"}
<｜tool▁call▁end｜><｜tool▁calls▁end｜>
"""

from dataclasses import replace

from parsers.family import Family, Reasoning
from parsers.machine.markers import GAP, NAME, Ahead, Either, maybe
from parsers.syntax import CallSyntax

_SECTION = "<｜tool▁calls▁begin｜>"
_SEP = "<｜tool▁sep｜>"
_CALLS = CallSyntax(
    section_opener=_SECTION,
    opener="<｜tool▁call▁begin｜>",
    after_name=_SEP,
    closer="<｜tool▁call▁end｜>",
    section_closer="<｜tool▁calls▁end｜>",
)

DEEPSEEK_V3_1 = Family(
    name="deepseek_v31",
    reasoning=Reasoning(),
    calls=_CALLS,
    fingerprints=((_SECTION,),),
    reasoning_signs=("<think>", "</think>"),
    reasoning_parsers=("deepseek_v3",),
)

DEEPSEEK_R1 = DEEPSEEK_V3_1.variant(
    "deepseek_r1",
    calls=replace(
        _CALLS,
        before_name="function" + _SEP,
        after_name="\n```json\n",
        after_arguments="\n```",
        separator="\n",
        head=(GAP, maybe("function"), _SEP, NAME, GAP, Either(("```", maybe("json")), Ahead("{"))),
    ),
    fingerprints=((_SECTION, "```json"),),
    tool_call_parsers=("deepseek_v3",),
)
