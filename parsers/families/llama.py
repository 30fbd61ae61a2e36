"""Llama 3.x, and Llama 4 with a template that asks for JSON.

{"name": "tide", "parameters": {"port": "Brest"}}; {"name": "moon", "parameters": {"days": 2}}
"""

from parsers.family import Family
from parsers.syntax import CallSyntax, Json

LLAMA_JSON = Family(
    name="llama3_json",
    calls=CallSyntax(
        before_name='{"name": "',
        after_name='", "parameters": ',
        arguments=Json(envelope=True),
        after_arguments="}",
        separator="; ",
        unmarked=True,
        announcers=("<|python_tag|>", "<|python_start|>"),
        also={"separator": (",",), "section_closer": ("<|python_end|>",)},
    ),
    fingerprints=(("<|start_header_id|>", "ipython"), ("<|header_start|>", '"parameters"')),
    tool_call_parsers=("llama4_json",),
)
