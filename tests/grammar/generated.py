"""Random schemas, patterns, grammars and structural tags."""

TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
VALUES = [0, 1, 2.5, -3, "", "a", "ab", True, None, [1], {"a": 1}]
JUNK = [*VALUES, 10**400, float("inf"), float("nan"), "#", "#/a/0", "[", "\ud800", "\0", [[]], [None], {}]


def random_schema(rng, depth, junk):
    def sub():
        return (
            random_schema(rng, depth - 1, junk) if depth else rng.choice([{"type": rng.choice(TYPES)}, True])
        )

    makers = {
        "enum": lambda: rng.sample(VALUES, 3),
        "const": lambda: rng.choice(VALUES),
        "properties": lambda: {key: sub() for key in rng.sample("abc", 2)},
        "required": lambda: rng.sample("abc", 1),
        "patternProperties": lambda: {"^a": sub()},
        "pattern": lambda: rng.choice(["^a+$", "b", "^(a|bc)"]),
        "uniqueItems": lambda: True,
        "multipleOf": lambda: rng.choice([2, 0.5]),
        "$ref": lambda: "#/$defs/d",
        **dict.fromkeys(
            ("items", "additionalProperties", "propertyNames", "not", "contains", "unevaluatedProperties"),
            sub,
        ),
        **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), lambda: [sub(), sub()]),
        **{
            end + noun: lambda: rng.randint(0, 3)
            for end in ("min", "max")
            for noun in ("Length", "Items", "imum", "Properties")
        },
    }
    schema = {"type": rng.choice(TYPES)} if rng.random() < 0.7 else {}
    for keyword in rng.sample(sorted(makers), rng.randint(0, 3)):
        schema[keyword] = rng.choice(JUNK) if rng.random() < junk else makers[keyword]()
    return schema


def random_pattern(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice(["a", "b", "[ab]", "[^a]", ".", ""])
    parts = [random_pattern(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    return f"({rng.choice(['', '|']).join(parts)}){rng.choice(['', '', '?', '*', '+', '{2}', '{1,3}'])}"


def random_expression(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice(['"a"', '"ab"', '"bc"', "[ab]", "[^a]", "[a-c]*", '""', "x", "root"])
    parts = [random_expression(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    return f"({rng.choice([' ', ' | ']).join(parts)}){rng.choice(['', '', '?', '*', '+', '{2}', '{1,3}'])}"


def constant(text):
    return {"type": "const_string", "value": text}


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def random_format(rng, depth):
    text = rng.choice(["a", "ab", "bb", "ca"])
    if not depth:
        return rng.choice(
            [constant(text), {"type": "regex", "pattern": "b+"}, {"type": "any_text", "excludes": [text]}]
        )
    inner, other = random_format(rng, depth - 1), random_format(rng, depth - 1)
    return rng.choice(
        [
            {"type": rng.choice(["sequence", "or"]), "elements": [inner, other]},
            {"type": rng.choice(["optional", "star"]), "content": inner},
            tag("a", inner, "c"),
            {"type": "dispatch", "rules": [[text, inner]], "loop": rng.random() < 0.5},
            {"type": "triggered_tags", "triggers": [text], "tags": [tag(text, constant("c"), "")]},
        ]
    )
