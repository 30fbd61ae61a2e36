r"""Qwen3-Coder, Qwen3.5 to 3.8, and Qwen4.

Need it.\n</think>\n\n<tool_call>\n<function=tide>\n<parameter=port>\nBrest\n</parameter>\n</function>
</tool_call>
"""

from parsers.family import Family, Reasoning, Thinking, named_efforts
from parsers.syntax import CallSyntax, Tagged

PARAMETERS = Tagged(
    before_key="<parameter=", after_key=">", padding="\n", closer="</parameter>", separator="\n"
)

CALLS = CallSyntax(
    opener="<tool_call>",
    before_name="\n<function=",
    after_name=">\n",
    arguments=PARAMETERS,
    after_arguments="</function>\n",
    closer="</tool_call>",
    separator="\n",
)

QWEN_XML = Family(
    name="qwen_xml",
    reasoning=Reasoning(),
    calls=CALLS,
    thinking=Thinking(efforts=named_efforts("low", "medium", "xhigh")),  # Read from 3.8 on.
    fingerprints=(("<tool_call>", "<function=", "<parameter="),),
    architectures=(
        "Qwen3_5ForCausalLM",
        "Qwen3_5MoeForCausalLM",
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5MoeForConditionalGeneration",
    ),
    reasoning_signs=("<think>", "</think>"),
    reasoning_parsers=("qwen3", "qwen4", "mimo", "step3p5"),
    tool_call_parsers=("qwen3_coder", "qwen3_xml", "qwen4", "step3p5", "step5"),
)
