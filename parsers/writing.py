"""Writes calls as a family's model would."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from parsers.schema import json_type
from parsers.syntax import PLACEHOLDER, BareKeys, CallSyntax, Elements, Json, Keywords, Tagged


def write_calls(syntax: CallSyntax, calls: Iterable[tuple[str, Mapping[str, Any], str | None]]) -> str:
    written = [_call(syntax, *call, place) for place, call in enumerate(calls)]
    if not written:
        return ""
    return syntax.section_opener + syntax.separator.join(written) + syntax.section_closer


def _call(
    syntax: CallSyntax, name: str, arguments: Mapping[str, Any], call_id: str | None, place: int
) -> str:
    # An id that ends in a number counts calls across the conversation, which `place` can't.
    counted = (call_id or "").rpartition(":")[2]
    index = counted if counted.isdecimal() else str(place)
    values = {
        "{index}": index,
        "{number}": str(place + 1),
        "{id}": call_id or f"call{place:05}",
        "{name}": name,
    }
    head = syntax.opener + syntax.before_name + "{name}" + syntax.after_name
    head = PLACEHOLDER.sub(lambda placeholder: values[placeholder[0]], head)
    return head + _arguments(syntax, arguments) + syntax.after_arguments + syntax.closer


def _arguments(syntax: CallSyntax, arguments: Mapping[str, Any]) -> str:
    match style := syntax.arguments:
        case Json():
            return _json(arguments)
        case Keywords():
            return f"({', '.join(f'{key}={_python(value)}' for key, value in arguments.items())})"
        case BareKeys():
            return _bare_keys(style, arguments)
        case Tagged():
            return "".join(_tagged(style, key, value) for key, value in arguments.items())
        case Elements():
            return _elements(style, arguments)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _python(value: Any) -> str:
    if isinstance(value, str):
        return _json(value)
    return repr(value)


def _bare(value: Any) -> str:
    if isinstance(value, str):
        return value
    return _json(value)


def _bare_keys(style: BareKeys, value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_bare_keys(style, item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_bare_keys(style, item) for item in value) + "]"
    if isinstance(value, str):
        return style.quote + value + style.quote
    return _json(value)


def _tagged(style: Tagged, key: str, value: Any) -> str:
    for character, entity in style.entities:
        key = key.replace(character, entity)
    head = style.before_key + key + style.after_key.replace("{type}", style.types.get(json_type(value), ""))
    text = _json(value) if style.quotes_strings else _bare(value)
    return head + style.padding + text + style.padding + style.closer + style.separator


def _elements(style: Elements, value: Any) -> str:
    if not isinstance(value, Mapping | list):
        return _bare(value)
    if isinstance(value, Mapping):
        members = [(key, item) for key, item in value.items() if item is not None]
    else:
        members = [(style.item, item) for item in value]
    return "".join(
        f"{style.prefix}<{key}>{_elements(style, item)}{style.prefix}</{key}>" for key, item in members
    )
