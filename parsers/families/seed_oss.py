r"""Seed-OSS: Qwen's XML in tags of its own, with no newlines around values.

<seed:think>Need it.</seed:think>\n<seed:tool_call>\n<function=tide>\n<parameter=port>Brest</parameter>
</function>\n</seed:tool_call>
"""

from dataclasses import replace

from parsers.families.qwen_xml import CALLS, PARAMETERS
from parsers.family import Family, Reasoning, Switch, Thinking

SEED_OSS = Family(
    name="seed_oss",
    reasoning=Reasoning("<seed:think>", "</seed:think>"),
    calls=replace(
        CALLS,
        opener="<seed:tool_call>",
        closer="</seed:tool_call>",
        arguments=replace(PARAMETERS, padding=""),
    ),
    thinking=Thinking((Switch("thinking_budget", on=None, off=0),)),
    fingerprints=(("<seed:tool_call>",),),
    architectures=("SeedOssForCausalLM",),
)
