r"""MiniMax M2, and M3, which nests its arguments and puts `]<]minimax[>[` before every tag.

Need it.\n</think>\n\n<minimax:tool_call>\n<invoke name="tide">\n<parameter name="port">Brest</parameter>
</invoke>\n</minimax:tool_call>
"""

from parsers.family import Family, Reasoning, Switch, Thinking
from parsers.machine.markers import QUOTE, Capture, Marker, Run, maybe
from parsers.machine.table import ANSWER, START, Rule
from parsers.syntax import CallSyntax, Elements, Tagged

_MARK = "]<]minimax[>["


def _tag(start: str, field: str) -> Marker:
    """The quotes around a name may be single or missing."""
    name = Capture(field, Run("[^<>\"'\\n\\ud800-\\udfff]", 256))
    return (f"{start} name=", maybe(QUOTE), name, maybe(QUOTE), ">")


MINIMAX_M2 = Family(
    name="minimax_m2",
    reasoning=Reasoning(),
    calls=CallSyntax(
        section_opener="<minimax:tool_call>\n",
        before_name='<invoke name="',
        after_name='">\n',
        arguments=Tagged(
            before_key='<parameter name="',
            after_key='">',
            closer="</parameter>",
            separator="\n",
            head=_tag("<parameter", "key"),
        ),
        closer="</invoke>",
        separator="\n",
        section_closer="\n</minimax:tool_call>",
        head=_tag("<invoke", "name"),
    ),
    fingerprints=(("<minimax:tool_call>",),),
    architectures=("MiniMaxM2ForCausalLM",),
    reasoning_parsers=("minimax_m2_append_think",),
)

MINIMAX_M3 = Family(
    name="minimax_m3",
    # Left to choose, the model may begin with a lone closer.
    reasoning=Reasoning("<mm:think>", "</mm:think>", rules={START: (Rule("</mm:think>", ANSWER),)}),
    calls=CallSyntax(
        section_opener=f"{_MARK}<tool_call>\n",
        before_name=f'{_MARK}<invoke name="',
        after_name='">',
        arguments=Elements(_MARK),
        closer=f"{_MARK}</invoke>",
        separator="\n",
        section_closer=f"\n{_MARK}</tool_call>",
        head=_tag(f"{_MARK}<invoke", "name"),
    ),
    thinking=Thinking((Switch("thinking_mode", "enabled", "disabled"),)),
    fingerprints=((_MARK,),),
    architectures=("MiniMaxM3SparseForCausalLM", "MiniMaxM3SparseForConditionalGeneration"),
)
