r"""Hermes, Qwen2.5, Qwen3, SmolLM3, Granite 4.0 and 4.1.

<think>\nNeed it.\n</think>\n\n<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>
"""

from parsers.family import Family, Reasoning
from parsers.syntax import CallSyntax, Json

CALLS = CallSyntax(
    opener="<tool_call>",
    before_name='\n{"name": "',
    after_name='", "arguments": ',
    arguments=Json(envelope=True),
    after_arguments="}\n",
    closer="</tool_call>",
    separator="\n",
)

HERMES = Family(
    name="hermes",
    reasoning=Reasoning(),
    calls=CALLS,
    fingerprints=(
        ("<tool_call>", "<args-json-object>"),
        ("<tool_call>", "</tool_call>", '"arguments"', '{"name"'),
        ("<tool_call>", "</tool_call>", '\\"arguments\\"', '{\\"name\\"'),
    ),
    architectures=("Qwen3ForCausalLM", "Qwen3MoeForCausalLM"),
    reasoning_signs=("<think>", "</think>"),
    reasoning_parsers=("qwen3",),
    tool_call_parsers=("qwen3_json", "granite4"),
)
