"""Ergo, whose markers are control tokens without names. Its prompts open the reasoning.

Need it.<ctrl2>One moment.<ctrl3>{"name":"tide","arguments":{"port":"Brest"}}<ctrl4>
"""

from parsers.family import Family, Reasoning
from parsers.syntax import CallSyntax, Json

ERGO = Family(
    name="ergo",
    reasoning=Reasoning("<ctrl1>", "<ctrl2>"),
    calls=CallSyntax(
        opener="<ctrl3>",
        before_name='{"name":"',
        after_name='","arguments":',
        arguments=Json(envelope=True),
        after_arguments="}",
        closer="<ctrl4>",
    ),
    fingerprints=(("<ctrl1>", "<ctrl3>", "<ctrl4>"),),
    architectures=("ErgoForCausalLM",),
)
