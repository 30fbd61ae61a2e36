"""Cohere's Command models from R7B on. They put an answer between tokens of its own, of two names.

<|START_THINKING|>Need it.<|END_THINKING|><|START_ACTION|>[
    {"tool_call_id": "0", "tool_name": "tide", "parameters": {"port": "Brest"}}
]<|END_ACTION|>
"""

from parsers.family import Family, Reasoning, Switch, Thinking
from parsers.machine.markers import Either
from parsers.machine.table import ANSWER, CONTENT, Rule
from parsers.syntax import CallSyntax, Json

_ACTION = "<|START_ACTION|>"
_ANSWER_OPENERS = ("<|START_RESPONSE|>", "<|START_TEXT|>")
_ANSWER_ENDS = Rule(Either("<|END_RESPONSE|>", "<|END_TEXT|>"), ANSWER)
_NAMES = ("cohere_command3", "cohere_command4")

COHERE = Family(
    name="cohere",
    reasoning=Reasoning(
        opener="<|START_THINKING|>",
        closer="<|END_THINKING|>",
        answer_openers=_ANSWER_OPENERS,
        rules={ANSWER: (Rule(Either(*_ANSWER_OPENERS), ANSWER), _ANSWER_ENDS), CONTENT: (_ANSWER_ENDS,)},
    ),
    calls=CallSyntax(
        section_opener=f"{_ACTION}[\n    ",
        before_name='{"tool_call_id": "{index}", "tool_name": "',
        after_name='", "parameters": ',
        arguments=Json(
            envelope=True, name_key="tool_name", arguments_key="parameters", ignored_keys=("tool_call_id",)
        ),
        after_arguments="}",
        separator=",\n    ",
        section_closer="\n]<|END_ACTION|>",
        also={"section_opener": (f"{_ACTION}\n[", _ACTION), "section_closer": ("]\n<|END_ACTION|>",)},
    ),
    thinking=Thinking((Switch("reasoning"), Switch("enable_thinking"))),
    fingerprints=((_ACTION, "<|END_ACTION|>"),),
    reasoning_parsers=_NAMES,
    tool_call_parsers=_NAMES,
)
