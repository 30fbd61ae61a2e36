"""Schemas, grammars and requests that would cost an unguarded server its process, gigabytes or minutes."""

import json
from functools import partial

from tests.support.protocols import xml_call
from tests.support.replay import saying

# Each letter can be read in 600 ways.
AMBIGUOUS = (
    'root ::= "Q" s "!"\ns ::= t | s t\nc ::= [a-z ] | "(" s ")"\n'
    + f"t ::= {' | '.join(f't{i}' for i in range(300))}\n"
    + "".join(f't{i} ::= c | c "{i}"\n' for i in range(300))
)
DOUBLING = (
    "root ::= x\nx[lazy] ::= r0\n"
    + "".join(f"r{i} ::= r{i + 1} r{i + 1}\n" for i in range(30))
    + "r30 ::= [ab]"
)
NESTED_PATTERN = "(" * 30_000 + "secret" + ")" * 30_000
# Every mask takes milliseconds, and none is slow enough to be refused.
NESTING = 'root ::= ([^()] | "(" root ")")*'
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
CATASTROPHIC, NEAR_MISS = "^(a+)+$", "a" * 60 + "!"


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def with_p(schema, definitions=None):
    return {"type": "object", "properties": {"p": schema}, "$defs": definitions or {}}


def linked(count, link):
    """Definitions of which each is `link` of a reference to the next."""
    return with_p(ref(0), {str(n): link(ref(n + 1)) for n in range(count)} | {str(count): STRING})


def nested(depth, wrap, schema=STRING):
    for _ in range(depth):
        schema = wrap(schema)
    return schema


def wide(keys):
    """Each of the keys may be any of 500 things."""
    definitions = {str(n): {"const": f"v{n}"} for n in range(500)}
    definitions["any"] = {"anyOf": [ref(name) for name in definitions]}
    return {"type": "object", "properties": {key: ref("any") for key in keys}, "$defs": definitions}


def with_ids():
    leaves = {"$defs": {str(n): {"$id": f"{n}"} for n in range(4000)}, **STRING}
    return with_p(nested(20, lambda inner: {"$id": "a/" * 1000, "allOf": [inner]}, leaves))


# Each describes an object with the key `p`.
SCHEMAS = {
    "many-definitions": lambda: with_p(ref(7), {str(n): {} for n in range(4000)}),
    "deep": lambda: with_p(nested(50, lambda inner: {"items": inner})),
    "recursive": lambda: with_p({"anyOf": [STRING, {"$ref": "#"}, {"items": {"$ref": "#"}}]}),
    "cycle": lambda: with_p(ref("a"), {"a": ref("b"), "b": {"allOf": [ref("a")]}}),
    "long-chain": lambda: linked(5000, lambda next: next),
    "laughs-in-all-of": lambda: linked(40, lambda next: {"allOf": [next, next]}),
    "laughs-in-any-of": lambda: linked(40, lambda next: {"anyOf": [next, next]}),
    "laughs-in-keys": lambda: linked(40, lambda next: {"properties": dict.fromkeys("ab", next)}),
    "laughs-in-validation": lambda: linked(40, lambda next: {"not": {"not": {"allOf": [next, next]}}}),
    "multiplied-unions": lambda: with_p(
        {"allOf": [{"anyOf": [{"minLength": n}, STRING]} for n in range(40)]}
    ),
    "wide-union": lambda: wide(["p"]),
    "merged-keys": lambda: with_p({"allOf": [{"required": [f"k{n}"]} for n in range(5000)]}),
    "nested-ids": with_ids,
    "large-enum": lambda: with_p({"enum": [f"v{n}" for n in range(30_000)]}),
    "huge-enum": lambda: with_p({"enum": [0] * 250_000}),
    "too-large": lambda: with_p({"enum": [0] * 300_000}),
    "many-keys": lambda: {"properties": {f"k{n}": INTEGER for n in range(10_000)} | {"p": STRING}},
    "key-patterns": lambda: {"patternProperties": {f"^(p+)+{n}?$": STRING for n in range(2000)}},
    "catastrophic-pattern": lambda: with_p({"pattern": CATASTROPHIC, "not": INTEGER}),
    "catastrophic-lookahead": lambda: with_p({"pattern": "^(?=(a+)+$)(a|aa)+\\1$"}),
    "pattern-on-an-enum": lambda: with_p({"pattern": "^(?=(a+)+$)", "enum": [NEAR_MISS, "a"]}),
    "counted-pattern": lambda: with_p({"pattern": "^((a{1,100}){1,100}){1,100}!$"}),
    "long-repetitions": lambda: with_p({"type": "array", "minItems": 10**9, "maxItems": 10**18}),
}
# What the model writes for `p`, if not `NEAR_MISS`. The grammar must allow it: a script ignores masks.
VALUES = {
    "deep": [],
    "laughs-in-keys": {},
    "wide-union": "v1",
    "large-enum": "v1",
    "catastrophic-pattern": "a" * 60,
    "pattern-on-an-enum": "a",
}


def tool(parameters, name="f", **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def tools(count, **fields):
    return [tool(with_p(STRING), f"t{n}", **fields) for n in range(count)]


def chat(text="a", **fields):
    return {"messages": saying(text), "max_tokens": 100, "enable_thinking": False, **fields}


def outputs(text="a", n=1, max_tokens=100, **structured):
    return chat(text, n=n, max_tokens=max_tokens, structured_outputs=structured)


def tag(format):
    return json.dumps({"type": "structural_tag", "format": format})


def calling(schema, value, n=1, **fields):
    """The prompt is truncated, so that a schema of any size reaches the parser."""
    text = xml_call("f", p=value if isinstance(value, str) else json.dumps(value))
    return chat(text, tools=[tool(schema, **fields)], n=n, truncate_prompt_tokens=500, truncation_side="left")


def answer(value):
    return json.dumps({"p": value})


# The ways in which a schema reaches the server.
USES = {
    "tool": partial(calling, n=16),
    "strict-tool": partial(calling, strict=True),
    "format": lambda schema, value: chat(
        answer(value), response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    ),
    "text": lambda schema, value: outputs(answer(value), json=json.dumps(schema)),
    "tag": lambda schema, value: outputs(
        answer(value), structural_tag=tag({"type": "json_schema", "json_schema": schema})
    ),
}


def with_schema(name, use):
    return USES[use](SCHEMAS[name](), VALUES.get(name, NEAR_MISS))


_KEYS = [f"k{n}" for n in range(40)]
# Chat requests, for a server with Qwen3.6's template. To add a case, add a line here or to `SCHEMAS`.
REQUESTS = {
    "matches-nothing": lambda: outputs(grammar="root ::= root"),
    "wrong-typed-list": lambda: chat(allowed_token_ids=["x"] * 1_000_000),
    "wrong-typed-map": lambda: chat(logit_bias={f"k{n}": "x" for n in range(300_000)}),
    "escapes": lambda: chat(x="\ud83d" + "\\" * 15_000_000),
    "allowed-tools": lambda: chat(
        tools=tools(1024),
        tool_choice={"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools(1) * 50_000}},
    ),
    "blank-lines": lambda: outputs(grammar="\n" * 12_000 + 'start: "a"'),
    "slow-mask": lambda: outputs("Q a a a!", grammar=AMBIGUOUS),
    "slow-mask-for-many": lambda: outputs("Q a a a!", n=128, grammar=AMBIGUOUS),
    "slowish-masks-for-many": lambda: outputs(" a" * 5, n=128, grammar=NESTING),
    "growing-lexer-for-many": lambda: outputs(
        "the tide is in " * 5, n=128, max_tokens=16, regex="[a-z ]*[aeiou][a-z ]{200}"
    ),
    "slow-compile": lambda: outputs("b " * 10, max_tokens=8, grammar="root ::= " + "[^a] " * 6000),
    "doubling-rules": lambda: outputs("ab" * 50, max_tokens=8, grammar=DOUBLING),
    "nested-pattern": lambda: outputs(
        '"a"',
        structural_tag=tag({"type": "json_schema", "json_schema": {**STRING, "pattern": NESTED_PATTERN}}),
    ),
    "nested-regex": lambda: outputs(regex=NESTED_PATTERN),
    "catastrophic-regex": lambda: outputs("a" * 60, regex="(a+)+"),
    "counted-regex": lambda: outputs(regex="((a{1,1000}){1,1000}){1,1000}"),
    "long-regex": lambda: outputs(regex="a" * 10_000_000),
    "many-choices": lambda: outputs("v7", n=32, choice=[f"v{n}" for n in range(2**16)]),
    "many-choices-for-many": lambda: outputs("v7", n=128, choice=[f"v{n}" for n in range(2**16)]),
    "long-choices": lambda: outputs(choice=[f"{n}" * 100 for n in range(2**14)]),
    "deep-text": lambda: outputs(json='{"items":' * 100_000 + "{}" + "}" * 100_000),
    "deep-tag": lambda: outputs(structural_tag='{"format":' + "[" * 90_000 + "]" * 90_000 + "}"),
    "many-tools": lambda: chat(xml_call("t7", p="a"), tools=tools(1024), n=128),
    "many-strict-tools": lambda: chat(xml_call("t7", p="a"), tools=tools(1024, strict=True), n=32),
    "many-wide-keys": lambda: chat(
        xml_call("f", **dict.fromkeys(_KEYS, "v1")), tools=[tool(wide(_KEYS))], n=64, max_tokens=1000
    ),
    "many-validations": lambda: outputs('["a", "a"]', n=128, json={"uniqueItems": True, "items": STRING}),
} | {f"{name}-as-{use}": partial(with_schema, name, use) for name in SCHEMAS for use in USES}
