"""Mistral's models. Before version 11 of the tokenizer, the calls were one JSON array.

[THINK]Need it.[/THINK][TOOL_CALLS]tide[ARGS]{"port": "Brest"}[TOOL_CALLS]moon[ARGS]{"days": 2}
"""

from parsers.family import CallIds, Family, Reasoning, Switch, Thinking, named_efforts
from parsers.machine.markers import GAP, ID, NAME, Ahead, Either, maybe
from parsers.syntax import CallSyntax, json_array

_MARK = "[TOOL_CALLS]"
_NAMES = {"reasoning_parsers": ("mistral",), "tool_call_parsers": ("mistral",)}

MISTRAL = Family(
    name="mistral",
    reasoning=Reasoning("[THINK]", "[/THINK]"),
    calls=CallSyntax(
        opener=_MARK,
        after_name="[ARGS]",
        head=(GAP, NAME, maybe("[CALL_ID]", ID), Either("[ARGS]", Ahead("{"))),
    ),
    thinking=Thinking((Switch("reasoning_effort", "high", "none"),), named_efforts("high")),
    call_ids=CallIds("{random}", length=9, accepted="[A-Za-z0-9]{9}"),
    fingerprints=((_MARK, "[ARGS]"),),
    architectures=(
        "Mistral3ForConditionalGeneration",
        "Ministral3ForCausalLM",
        "MistralLarge3ForCausalLM",
    ),
    reasoning_signs=("[THINK]",),
)

# It always thinks, so off is its lowest effort.
MISTRAL_LARGE_4 = MISTRAL.variant(
    "mistral_large_4",
    thinking=Thinking(
        (Switch("reasoning_effort", on=None, off="low"),), named_efforts("low", "medium", "high")
    ),
    fingerprints=((_MARK, "[ARGS]", "reasoning_effort", "'medium'"),),
    architectures=("MistralLarge4ForCausalLM",),
    **_NAMES,
)

# The first Magistral reasons in think tags that are plain text.
MAGISTRAL = MISTRAL.variant(
    "magistral",
    reasoning=Reasoning(),
    reasoning_signs=(),
    fingerprints=((_MARK, "[ARGS]", "<think>"),),
    **_NAMES,
)

MISTRAL_ARRAY = MISTRAL.variant(
    "mistral_array", reasoning=None, calls=json_array(_MARK), fingerprints=((_MARK,),), **_NAMES
)
