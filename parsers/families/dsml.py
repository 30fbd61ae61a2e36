r"""DeepSeek V3.2, V4 and V4.1. Only `｜DSML｜` is a token, and V4.1 puts a space after it.

Need it.</think>\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="tide">
<｜DSML｜parameter name="port" string="true">Brest</｜DSML｜parameter>
</｜DSML｜invoke>\n</｜DSML｜tool_calls>
"""

from parsers.family import Family, Reasoning, Switch, Thinking, named_efforts
from parsers.machine.markers import KEY, WORD, Capture, maybe
from parsers.syntax import CallSyntax, Tagged

_SWITCHES = (Switch("thinking"), Switch("enable_thinking"), Switch("thinking_mode", "thinking", "chat"))
_IS_STRING = {"string": "true"} | dict.fromkeys(("number", "boolean", "null", "object", "array"), "false")


def _calls(mark: str, section: str, *misspellings: str) -> CallSyntax:
    before_key = f'<{mark}parameter name="'
    return CallSyntax(
        section_opener=f"<{mark}{section}>\n",
        before_name=f'<{mark}invoke name="',
        after_name='">\n',
        arguments=Tagged(
            before_key=before_key,
            after_key='" string="{type}">',
            closer=f"</{mark}parameter>",
            separator="\n",
            types=_IS_STRING,
            head=(before_key, KEY, '"', maybe(' string="', Capture("type", WORD), '"'), ">"),
        ),
        closer=f"</{mark}invoke>",
        separator="\n",
        section_closer=f"\n</{mark}{section}>",
        also={
            "section_opener": tuple(f"<{mark}{tag}>" for tag in misspellings),
            "section_closer": tuple(f"</{mark}{tag}>" for tag in misspellings),
        },
    )


DEEPSEEK_V3_2 = Family(
    name="deepseek_v32",
    reasoning=Reasoning(),
    calls=_calls("｜DSML｜", "function_calls"),
    thinking=Thinking(_SWITCHES),
    fingerprints=(("｜DSML｜", "function_calls"),),
    architectures=("DeepseekV32ForCausalLM",),
    reasoning_parsers=("deepseek_v3",),
)

DEEPSEEK_V4 = DEEPSEEK_V3_2.variant(
    "deepseek_v4",
    calls=_calls("｜DSML｜", "tool_calls", "toolcalls", "tool"),
    thinking=Thinking(_SWITCHES, named_efforts("low", "high", "max")),
    fingerprints=(("｜DSML｜",),),
    architectures=("DeepseekV4ForCausalLM", "DeepseekV4ForConditionalGeneration"),
)

DEEPSEEK_V4_1 = DEEPSEEK_V4.variant(
    "deepseek_v41",
    calls=_calls("｜DSML｜ ", "calls", "tool_calls"),
    fingerprints=(("｜DSML｜", " calls>"),),
    architectures=("DeepseekV41ForCausalLM",),
)
