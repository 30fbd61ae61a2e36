"""What a tool's JSON Schema says about the type of a value."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_ANY = frozenset({"string", "integer", "number", "boolean", "null", "object", "array"})
# Clients write these for JSON Schema's own names.
_ALIASES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
_ALIASES |= {"list": "array", "tuple": "array", "double": "number"}
_IMPLIED = {"properties": "object", "items": "array", "prefixItems": "array"}
_MOST_BRANCHES = 256


def json_type(value: object) -> str:
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, int | float):
        return "number"
    if isinstance(value, Mapping):
        return "object"
    return "null" if value is None else "string" if isinstance(value, str) else "array"


class Schema:
    """All the subschemas that may describe one value. Schemas come from clients and may be malformed."""

    def __init__(self, nodes: list[Any], root: Any) -> None:
        self._root = root
        self._nodes = list(_branches(nodes, root))

    @property
    def types(self) -> frozenset[str]:
        if not self._nodes:
            # Nothing describes the value, so only a container shows that it is more than text.
            return frozenset({"string", "object", "array"})
        return frozenset(name for node in self._nodes for name in _own_types(node)) or _ANY

    def lists(self, text: str) -> bool:
        """Whether `text` is one of the strings that the schema enumerates."""
        return any(text in _choices(node) for node in self._nodes)

    def declares(self, key: str) -> bool:
        return any(key in _mapping(node.get("properties")) for node in self._nodes)

    def member(self, key: str) -> "Schema":
        found = [_mapping(node.get("properties")).get(key) for node in self._nodes]
        if not self.declares(key):
            found = [node.get("additionalProperties") for node in self._nodes]
            # A client's patterns are not run, since one can take for ever.
            found += [sub for node in self._nodes for sub in _mapping(node.get("patternProperties")).values()]
        return Schema(found, self._root)

    def item(self, index: int) -> "Schema":
        found = []
        for node in self._nodes:
            leading = _list(node.get("prefixItems")) or _list(node.get("items"))
            found.append(leading[index] if index < len(leading) else node.get("items"))
        return Schema(found, self._root)


def _branches(nodes: list[Any], root: Any) -> Iterator[Mapping[str, Any]]:
    seen: set[int] = set()
    while nodes and len(seen) < _MOST_BRANCHES:
        node = nodes.pop()
        if node is True:
            yield {}
        elif isinstance(node, Mapping) and id(node) not in seen:
            seen.add(id(node))
            yield node
            for keyword in ("anyOf", "oneOf", "allOf"):
                nodes += _list(node.get(keyword))[:_MOST_BRANCHES]
            if isinstance(reference := node.get("$ref"), str):
                nodes.append(_resolve(reference, root))


def _resolve(reference: str, root: Any) -> Any:
    """Follow a pointer into the tool's own schema. Any other reference says nothing."""
    if not re.match("#(/|$)", reference):
        return None
    node = root
    for step in unquote(reference).split("/")[1:]:
        members = {str(i): item for i, item in enumerate(node)} if isinstance(node, list) else _mapping(node)
        node = members.get(step.replace("~1", "/").replace("~0", "~"))
    return node


def _own_types(node: Mapping[str, Any]) -> set[str]:
    declared = _list(node.get("type")) or [node.get("type")]
    names = {_ALIASES.get(name.lower(), name.lower()) for name in declared if isinstance(name, str)} & _ANY
    names = names or {json_type(choice) for choice in _choices(node)}
    names = names or {name for keyword, name in _IMPLIED.items() if keyword in node}
    return names | {"null"} if names and node.get("nullable") is True else names


def _choices(node: Mapping[str, Any]) -> list[Any]:
    return [node["const"]] if "const" in node else _list(node.get("enum"))


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
