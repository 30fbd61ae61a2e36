"""GLM-4-0414, GLM 4.5 to 5.x, and Ling 3. GLM 4.5 and Ling put newlines between the tags.

Need it.</think><tool_call>tide<arg_key>port</arg_key><arg_value>Brest</arg_value></tool_call>
"""

from dataclasses import replace

from parsers.family import Family, Reasoning, Switch, Thinking, named_efforts
from parsers.machine.markers import GAP, NAME, Ahead, Either, maybe
from parsers.syntax import CallSyntax, Tagged

_PAIRS = Tagged(before_key="<arg_key>", after_key="</arg_key><arg_value>", closer="</arg_value>")
_COMPACT = CallSyntax(
    opener="<tool_call>",
    arguments=_PAIRS,
    closer="</tool_call>",
    # No space may come before the name, or "<tool_call> and </tool_call>" would be a call.
    head=(maybe("\n"), NAME, Ahead((GAP, Either("<arg_key>", "</tool_call>")))),
)
_SPACED = replace(
    _COMPACT,
    after_name="\n",
    arguments=replace(_PAIRS, after_key="</arg_key>\n<arg_value>", separator="\n"),
    separator="\n",
)
_NAMES = {"reasoning_parsers": ("glm45", "glm47"), "tool_call_parsers": ("glm45", "glm47")}

GLM_4_7 = Family(
    name="glm47",
    reasoning=Reasoning(),
    calls=_COMPACT,
    thinking=Thinking(efforts=named_efforts("high", "max")),  # Read by 5.2.
    fingerprints=(("[gMASK]", "<arg_key>"),),
    architectures=("Glm4MoeLiteForCausalLM", "GlmMoeDsaForCausalLM"),
    reasoning_parsers=("glm45",),
    tool_call_parsers=("glm45", "poolside_v1"),
)

GLM_4_5 = GLM_4_7.variant(
    "glm45",
    calls=_SPACED,
    thinking=Thinking(),
    fingerprints=(("[gMASK]", "<arg_key>", "/nothink"),),
    architectures=("Glm4MoeForCausalLM", "Glm4vMoeForConditionalGeneration"),
    **_NAMES,
)

# It always thinks, so off is its lowest effort.
GLM_5_3 = GLM_4_7.variant(
    "glm53",
    thinking=Thinking((Switch("reasoning_effort", on=None, off="low"),), named_efforts("low", "high", "max")),
    fingerprints=(("[gMASK]", "<arg_key>", "Reasoning Effort:", "'low'"),),
    architectures=("Glm5NextForCausalLM", "Glm5NextForConditionalGeneration"),
    **_NAMES,
)

LING_3 = GLM_4_5.variant(
    "ling3",
    thinking=Thinking((Switch("enable_thinking"), Switch("thinking_option", "on", "off"))),
    fingerprints=(("<role>ASSISTANT</role>", "<arg_key>"),),
    architectures=("BailingMoeV3ForCausalLM", "BailingMoeV3VLForConditionalGeneration"),
)

# Each call is a turn of its own, with the tool's name on the line of its header. The template only asks for
# JSON, so this is from the model card: `tide\n{"port": "Brest"}<|assistant|>moon\n{"days": 2}`.
GLM_4_0414 = Family(
    name="glm4_0414",
    reasoning=Reasoning(),
    calls=CallSyntax(
        after_name="\n", separator="<|assistant|>", unmarked=True, announcers=("<|assistant|>",)
    ),
    fingerprints=(("<|assistant|>", "<|observation|>", "metadata", "# 可用工具"),),
    reasoning_signs=("<think>", "</think>"),
)
