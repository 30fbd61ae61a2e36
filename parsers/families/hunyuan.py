r"""Hunyuan A13B, whose template doesn't show the tags around an answer. Its calls are derived.

<think>\nEasy.\n</think>\n<answer>\nFour.\n</answer>
"""

from parsers.family import Family, Reasoning
from parsers.machine.markers import END, GAP, Either
from parsers.machine.table import ANSWER, CONTENT, Rule

_ANSWER_ENDS = Rule((GAP, "</answer>", GAP, END), ANSWER)
# It means "Assistant:". The template writes it before an answer when there are tools.
_LABEL = "助手："

HUNYUAN = Family(
    name="hunyuan",
    reasoning=Reasoning(
        rules={ANSWER: (Rule(Either("<answer>", _LABEL), ANSWER), _ANSWER_ENDS), CONTENT: (_ANSWER_ENDS,)}
    ),
    architectures=("HunYuanMoEV1ForCausalLM", "HunYuanDenseV1ForCausalLM"),
    reasoning_parsers=("hunyuan_a13b",),
)
