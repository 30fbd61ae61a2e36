"""Checks values against a schema, with jsonschema-rs."""

import json
from functools import cache
from typing import Any

import jsonschema_rs

from app.grammar.regexes import translate
from app.grammar.rules import Rules, Unenforceable
from app.grammar.schema_graph import DYNAMIC, LISTS, MAPS, SINGLE, Document, Node

_MAX_MESSAGE_LENGTH = 300
_REGEX_BYTES = 2**25
# The linear-time engine has no lookaround or backreference. Only a schema that it refuses gets the other.
_ENGINES: tuple[jsonschema_rs.RegexOptions | jsonschema_rs.FancyRegexOptions, ...] = (
    jsonschema_rs.RegexOptions(size_limit=_REGEX_BYTES),
    jsonschema_rs.FancyRegexOptions(size_limit=_REGEX_BYTES, backtrack_limit=100_000),
)


def schema_error(schema: Any, text: str) -> str | None:
    """Why a finished answer or a call's arguments don't fit the schema, or None if they do."""
    try:
        value = json.loads(text)
    except ValueError:
        return "The value is not valid JSON."
    try:
        validator_of(Document(schema, Rules())).validate(value)
    except jsonschema_rs.ValidationError as error:
        place = "".join(f"/{step}" for step in error.instance_path)
        message = error.message
        if len(message) > _MAX_MESSAGE_LENGTH:
            # It begins with the value, and ends with the cause.
            message = f"{message[: _MAX_MESSAGE_LENGTH // 2]}...{message[-_MAX_MESSAGE_LENGTH // 2 :]}"
        return f"At #{place[:_MAX_MESSAGE_LENGTH]}: {message}"
    except Unenforceable as error:
        return f"The value could not be validated against the schema: {error}."
    return None


def validator_of(document: Document) -> Any:
    """A validator for the subschemas as the grammar read them, so that both mean the same by a schema."""
    nodes, numbers = [document.root], {document.root: 0}

    def reference(node: Node) -> dict[str, str]:
        if node not in numbers:
            numbers[node] = len(nodes)
            nodes.append(node)
        return {"$ref": f"#/$defs/{numbers[node]}"}

    definitions = {}
    for number, node in enumerate(nodes):  # The list grows meanwhile.
        if not node.keywords.keys().isdisjoint(DYNAMIC):
            # Where these lead depends on the schema's own nesting.
            return validator_for(document.root.source)
        definitions[str(number)] = _definition(node, reference)
    return validator_for({"$ref": "#/$defs/0", "$defs": definitions})


def _definition(node: Node, reference: Any) -> dict[str, Any] | bool:
    """A node as JSON Schema again, with a `reference` in place of each subschema."""
    if node.source is False:
        return False
    schema = own_keywords(node)
    for keyword, value in node.keywords.items():
        if keyword == "$ref":
            schema |= reference(node.target())
        elif keyword in SINGLE:
            # The validator names an unexpected key only under a plain `false`.
            schema[keyword] = value if value is False else reference(node.child(keyword))
        elif keyword in LISTS:
            schema[keyword] = [reference(child) for child in node.children(keyword)]
        elif keyword == "patternProperties":
            schema[keyword] = {_respelled(key): reference(node.child(keyword, key)) for key in value}
        elif keyword in MAPS:
            schema[keyword] = {key: reference(node.child(keyword, key)) for key in value}
    return schema


def own_keywords(node: Node) -> dict[str, Any]:
    """Those of a node's keywords that need no other subschema."""
    nested = {"$ref", *DYNAMIC, *SINGLE, *LISTS, *MAPS}
    schema = {keyword: value for keyword, value in node.keywords.items() if keyword not in nested}
    if "number" in schema.get("type", ()):
        schema["type"] = [name for name in schema["type"] if name != "integer"]
    if "pattern" in schema:
        schema["pattern"] = _respelled(schema["pattern"])
    return schema


def _respelled(pattern: str) -> str:
    """A pattern that the validator can read: the client's own if possible, which is best in a message."""
    translated = translate(pattern, search=True)
    if translated.unsupported or _can_read(pattern):
        return pattern
    return f"^{translated.regex}$"


def _can_read(pattern: str) -> bool:
    try:
        validator_for({"pattern": pattern})
    except Unenforceable:
        return False
    return True


@cache
def pattern_matcher(pattern: str) -> Any:
    """A function that tells whether a text matches the pattern."""
    return validator_for({"pattern": _respelled(pattern)}).is_valid


def validator_for(schema: Any) -> Any:
    """A validator for a schema as it stands. Raises `Unenforceable` if the schema is not valid."""
    for engine in _ENGINES:
        try:
            return jsonschema_rs.validator_for(
                schema, validate_formats=True, offline=True, pattern_options=engine
            )
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            cause = str(error).partition("\n")[0][:_MAX_MESSAGE_LENGTH]
    raise Unenforceable(f"it is not valid JSON Schema: {cause}")
