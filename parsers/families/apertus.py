"""Apertus, whose template takes past reasoning in a form of its own. Its calls are derived.

<|inner_prefix|>Easy.<|inner_suffix|>Four.
"""

from parsers.family import Family, Reasoning
from parsers.machine.table import ANSWER, CONTENT, Rule

_OPENER, _CLOSER = "<|inner_prefix|>", "<|inner_suffix|>"
# A block may span calls and their results, so a turn can hold a closer without an opener.
_LONE_CLOSER = (Rule(_CLOSER, ANSWER),)

APERTUS = Family(
    name="apertus_inner",
    reasoning=Reasoning(_OPENER, _CLOSER, rules={ANSWER: _LONE_CLOSER, CONTENT: _LONE_CLOSER}),
    fingerprints=((_OPENER, _CLOSER),),
)
