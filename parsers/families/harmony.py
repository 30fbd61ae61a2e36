"""gpt-oss, which writes a series of messages. A header gives each its channel, and a call its recipient.

<|channel|>analysis<|message|>Need it.<|end|><|start|>assistant<|channel|>commentary to=functions.tide
<|constrain|>json<|message|>{"port": "Brest"}<|call|>
"""

from parsers.family import Family, Reasoning, Switch, Thinking, named_efforts
from parsers.machine.markers import BLANKS, NAME, WORD, Either, Run, maybe
from parsers.machine.table import ANSWER, CONTENT, REASONING, START, Rule
from parsers.syntax import CallSyntax

_NEXT = "<|start|>assistant"
_FINAL = "<|channel|>final<|message|>"
# The model adds junk to a header, as in `commentary?`, and writes its channel or recipient twice.
_WORD = Run(r"[\w.\-/:@$?!,;*#]", 256)
_CHANNEL = ("<|channel|>", _WORD, BLANKS)
_BODY = (maybe("<|constrain|>", BLANKS), maybe(_WORD), BLANKS, "<|message|>")
_AFTER_NAME = maybe(_CHANNEL, maybe("to=", _WORD, BLANKS))
_FALSE_START = maybe(_CHANNEL, maybe("to=assistant", BLANKS))
_PLAIN_CHANNEL = ("<|channel|>", Either("commentary", "analysis"), BLANKS)
_RECIPIENT = ("to=", WORD, BLANKS)
_FRAME = (
    Rule("<|end|>", START),
    Rule(_NEXT, START),
    Rule((_FALSE_START, "<|channel|>analysis", BLANKS, _BODY), REASONING),
    Rule((_FALSE_START, _CHANNEL, _BODY), CONTENT),
)

GPT_OSS = Family(
    name="gpt_oss",
    reasoning=Reasoning(
        opener="<|channel|>analysis<|message|>",
        closer=f"<|end|>{_NEXT}{_FINAL}",
        answer_openers=(_FINAL,),
        rules=dict.fromkeys((START, REASONING, ANSWER, CONTENT), _FRAME),
    ),
    calls=CallSyntax(
        before_name="<|channel|>commentary to=functions.",
        after_name=" <|constrain|>json<|message|>",
        closer="<|call|>",
        separator=_NEXT,
        head=(_FALSE_START, maybe(_CHANNEL), "to=", maybe("functions."), NAME, BLANKS, _AFTER_NAME, _BODY),
        faultless_head=(
            Either((_PLAIN_CHANNEL, _RECIPIENT), (_RECIPIENT, _PLAIN_CHANNEL)),
            (maybe("<|constrain|>", BLANKS), maybe(WORD), BLANKS, "<|message|>"),
        ),
        # The closer is a stop token, so the parser seldom sees it.
        also={"closer": ("<|end|>", "")},
    ),
    # It always thinks, so off is its lowest effort.
    thinking=Thinking(
        (Switch("reasoning_effort", on=None, off="low"),), named_efforts("low", "medium", "high")
    ),
    fingerprints=(("<|channel|>", "<|message|>"),),
    architectures=("GptOssForCausalLM",),
    reasoning_parsers=("openai_gptoss",),
    tool_call_parsers=("openai",),
)
