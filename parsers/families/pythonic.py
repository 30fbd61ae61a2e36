"""Calls as a Python list, as Llama 4 and other models write them when their template asks for it.

[tide(port="Brest"), moon(days=2)]
"""

from parsers.family import Family
from parsers.syntax import CallSyntax, Keywords

PYTHONIC = Family(
    name="pythonic",
    calls=CallSyntax(
        section_opener="[",
        arguments=Keywords(by_schema=True),
        separator=", ",
        section_closer="]",
        unmarked=True,
        announcers=("<|python_start|>", "<|python_tag|>"),
        also={"section_closer": ("]\n<|python_end|>",)},
    ),
    # The example with which such templates show the syntax.
    fingerprints=(("[func_name1(",),),
)

LLAMA_4 = PYTHONIC.variant(
    "llama4_pythonic",
    fingerprints=(("<|header_start|>",),),
    architectures=("Llama4ForCausalLM", "Llama4ForConditionalGeneration"),
)
