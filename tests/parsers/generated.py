"""Strategies for replies: reasoning, content, and calls with schemas that fit their arguments."""

from hypothesis import strategies as st

from parsers.schema import json_type

_FRAGMENTS = [*"ab 1\n\t\"'\\{}[]<>/,:=é語🦜\u2028", "null", "True", "-2.5", "<td>", "</", "<fun", "\\u00e9"]
text = st.lists(st.sampled_from(_FRAGMENTS), max_size=8).map("".join)
# Templates trim the edges of reasoning and content.
prose = text.map(lambda middle: f"So{middle}.")
keys = st.sampled_from(["a", "path", "max_len", "name", "arguments", "type", "id", "größe"])
scalars = (
    text | st.booleans() | st.integers(-(10**20), 10**20) | st.floats(allow_nan=False, allow_infinity=False)
)


def calls(nulls=True):
    values = st.recursive(
        scalars | st.none() if nulls else scalars,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=5,
    )
    arguments = st.lists(st.dictionaries(keys, values, max_size=3), max_size=2)
    return arguments.map(lambda each: list(zip(("tide", "get-moon.v2"), each, strict=False)))


def schema_of(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: schema_of(item) for key, item in value.items()}}
    if isinstance(value, list):
        return {"type": "array", "prefixItems": [schema_of(item) for item in value]}
    return {"type": json_type(value)}


def tools_for(made):
    return {"ping": {}} | {name: schema_of(arguments) for name, arguments in made}
