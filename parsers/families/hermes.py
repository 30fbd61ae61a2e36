r"""Hermes, Qwen2.5, Qwen3, SmolLM3, Granite 4.0 and 4.1.

<think>\nNeed it.\n</think>\n\n<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>
"""

from parsers.family import Family, Reasoning
from parsers.syntax import TAUGHT

HERMES = Family(
    name="hermes",
    reasoning=Reasoning(),
    calls=TAUGHT,
    fingerprints=(
        ("<tool_call>", "<args-json-object>"),
        ("<tool_call>", "</tool_call>", '"arguments"', '{"name"'),
        ("<tool_call>", "</tool_call>", '\\"arguments\\"', '{\\"name\\"'),
    ),
    architectures=("Qwen3ForCausalLM", "Qwen3MoeForCausalLM"),
    reasoning_signs=("<think>", "</think>"),
    reasoning_parsers=("qwen3", "ripple"),
    tool_call_parsers=("qwen3_json", "granite4", "ripple"),
)
