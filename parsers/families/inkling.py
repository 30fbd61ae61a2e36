"""Inkling, which writes a series of messages. A token at the start of each says what it holds.

<|content_thinking|>Need it.<|end_message|><|message_model|>tide<|content_invoke_tool_json|>
{"name":"tide","args":{"port":"Brest"}}<|end_message|>
"""

from parsers.family import Family, Reasoning
from parsers.machine.markers import GAP, LABEL, WORD, Capture, maybe
from parsers.machine.table import ANSWER, CONTENT, REASONING, START, Rule
from parsers.syntax import CallSyntax

_NEXT = "<|message_model|>"
_END = "<|end_message|>"
_THINKING = "<|content_thinking|>"
_TEXT = "<|content_text|>"
_INVOKE = "<|content_invoke_tool_json|>"
_FRAME = (Rule(_END, START), Rule(_NEXT, START), Rule(_THINKING, REASONING), Rule(_TEXT, CONTENT))
_NAME = ('"name"', GAP, ":", GAP, '"', Capture("name", LABEL), '"')

INKLING = Family(
    name="inkling",
    reasoning=Reasoning(
        opener=_THINKING,
        closer=_END + _NEXT + _TEXT,
        answer_openers=(_TEXT,),
        rules=dict.fromkeys((START, REASONING, ANSWER, CONTENT), _FRAME),
    ),
    calls=CallSyntax(
        after_name=_INVOKE + '{"name":"{name}","args":',
        after_arguments="}",
        separator=_END + _NEXT,
        # The model may leave out the name before the marker.
        head=(maybe(WORD), _INVOKE, GAP, "{", GAP, _NAME, GAP, ",", GAP, '"args"', GAP, ":"),
    ),
    fingerprints=((_NEXT, _INVOKE),),
    architectures=(
        "InklingForCausalLM",
        "InklingForConditionalGeneration",
        "Inkling2ForConditionalGeneration",
        "Inkling2LoopForConditionalGeneration",
    ),
)
