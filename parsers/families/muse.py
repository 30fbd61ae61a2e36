r"""Muse Spark and Muse Glimmer, which write a series of messages. Its recipient says what each holds.

 to=self<|message|>Need it.<|eom|><|start|>assistant to=tide<|message|><atem:function_calls>
<atem:invoke name="tide">\n<atem:parameter name="port">Brest</atem:parameter>\n</atem:invoke>
</atem:function_calls>
"""

from parsers.family import Family, Reasoning, Switch, Thinking
from parsers.machine.markers import GAP, LABEL, WORD, Capture, maybe
from parsers.machine.table import ANSWER, CONTENT, REASONING, START, Rule
from parsers.syntax import CallSyntax, Tagged

_NEXT = "<|eom|><|start|>assistant"
_BLOCK = "<atem:function_calls>"
_ENDS = (Rule("<|eom|>", START), Rule("<|start|>assistant", START))
_BEGINS = (
    Rule("to=self<|message|>", REASONING),
    Rule("to=user<|message|>", CONTENT),
    Rule("to=commentary<|message|>", CONTENT),
)

MUSE = Family(
    name="muse",
    reasoning=Reasoning(
        opener=" to=self<|message|>",
        closer=f"{_NEXT} to=user<|message|>",
        answer_openers=(" to=user<|message|>", " to=commentary<|message|>"),
        rules={
            # A first message with no recipient is reasoning.
            START: (*_ENDS, *_BEGINS, Rule("<|message|>", REASONING)),
            # The model may go on to the next recipient without ending its message.
            REASONING: (*_ENDS, *_BEGINS),
            ANSWER: (*_ENDS, *_BEGINS),
            CONTENT: _ENDS,
        },
    ),
    calls=CallSyntax(
        before_name=" to=",
        after_name=f'<|message|>{_BLOCK}\n<atem:invoke name="{{name}}">\n',
        arguments=Tagged(
            before_key='<atem:parameter name="',
            after_key='">',
            closer="</atem:parameter>",
            separator="\n",
            entities=(("&", "&amp;"), ('"', "&quot;"), ("'", "&#39;"), ("<", "&lt;"), (">", "&gt;")),
        ),
        closer="</atem:invoke>\n</atem:function_calls>",
        separator=_NEXT,
        # One block may hold several calls, so the name that counts is the one in the tag.
        head=(
            maybe("to=", WORD, "<|message|>", GAP),
            maybe(_BLOCK, GAP),
            ('<atem:invoke name="', Capture("name", LABEL), '">'),
        ),
        also={"closer": ("</atem:invoke>",)},
    ),
    thinking=Thinking((Switch("disable_reasoning", on=False, off=True),)),
    fingerprints=(("<atem:invoke", "<|message|>"),),
    architectures=(
        "MuseGlimmerForCausalLM",
        "MuseGlimmerForConditionalGeneration",
        "MuseSparkForConditionalGeneration",
    ),
    reasoning_parsers=("muse_glimmer", "musespark"),
    tool_call_parsers=("muse_glimmer", "musespark"),
)
