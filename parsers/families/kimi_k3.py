"""Kimi K3, whose every part is an element: think, response, tools, and the message around them.

Need it.<|close|>think<|sep|><|open|>response<|sep|><|close|>response<|sep|><|open|>tools<|sep|>
<|open|>call tool="tide" index="1"<|sep|><|open|>argument key="port" type="string"<|sep|>Brest
<|close|>argument<|sep|><|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>
"""

from parsers.family import Family, Reasoning, Thinking, named_efforts
from parsers.machine.markers import DIGITS, KEY, LABEL, WORD, Capture, maybe
from parsers.machine.table import ANSWER, CONTENT, REASONING, Rule
from parsers.syntax import CallSyntax, Tagged


def _open(tag: str) -> str:
    return f"<|open|>{tag}<|sep|>"


def _close(tag: str) -> str:
    return f"<|close|>{tag}<|sep|>"


_ENDINGS = (Rule(_close("response"), ANSWER), Rule(_close("message"), ANSWER))
_RESPONSE = Rule(_open("response"), ANSWER)
_BEFORE_KEY = '<|open|>argument key="'

KIMI_K3 = Family(
    name="kimi_k3",
    reasoning=Reasoning(
        opener=_open("think"),
        closer=_close("think") + _open("response"),
        answer_openers=(_open("response"),),
        rules={
            REASONING: (Rule(_close("think"), ANSWER), _RESPONSE),
            ANSWER: (_RESPONSE, *_ENDINGS),
            CONTENT: _ENDINGS,
        },
    ),
    calls=CallSyntax(
        section_opener=_open("tools"),
        opener="<|open|>call",
        before_name=' tool="',
        after_name='" index="{number}"<|sep|>',
        arguments=Tagged(
            before_key=_BEFORE_KEY,
            after_key='" type="{type}"<|sep|>',
            closer=_close("argument"),
            types={name: name for name in ("string", "number", "boolean", "null", "object", "array")},
            entities=(("&", "&amp;"), ('"', "&quot;")),
            head=(_BEFORE_KEY, KEY, '"', maybe(' type="', Capture("type", WORD), '"'), "<|sep|>"),
        ),
        closer=_close("call"),
        section_closer=_close("tools"),
        head=(' tool="', Capture("name", LABEL), '"', maybe(' index="', DIGITS, '"'), "<|sep|>"),
    ),
    thinking=Thinking(efforts=named_efforts("low", "high", "max", variable="thinking_effort")),
    fingerprints=(("<|open|>", "<|end_of_msg|>"),),
    architectures=("KimiK3ForConditionalGeneration", "KimiK31ForConditionalGeneration"),
)
