"""Models with no call syntax that we know."""

from parsers.family import Family, Reasoning

PLAIN = Family(name="plain")

# `<think>Easy.</think>Four.` The block counts only where the prompt or the output begins with it.
THINK = Family(
    name="think",
    reasoning=Reasoning(),
    fingerprints=(("<think>",), ("</think>",)),
    reasoning_parsers=("holo2", "minicpmv", "olmo3", "poolside_v1", "step3", "step5", "zaya"),
)
