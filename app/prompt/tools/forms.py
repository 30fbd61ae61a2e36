"""The forms in which a template can be given a tool, from the client's own to the plainest.

Every template prints descriptions. So what one can't render of a schema is written there, as JSON.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

from app.json_types import JsonObject
from app.prompt.tools.coverage import function_tool
from app.prompt.tools.schemas import simplified, without
from parsers.schema import json_type

# These tell the model nothing that the rest of the schema doesn't.
_UNSAID = ("title", "$schema")
# Each parameter's form takes a few prompts to find. Past this many, the rest get their plainest.
_MAX_TRIED_PARAMETERS = 48

IsWhole = Callable[[JsonObject], bool]


def first_whole_form(tool: JsonObject, is_whole: IsWhole) -> JsonObject:
    return next(filter(is_whole, _forms(tool, is_whole)), None) or plainest_form(tool)


def with_optional_fields(tool: JsonObject) -> JsonObject:
    """Some templates can't render a tool that has no description or no parameters."""
    function = dict(tool["function"])
    function.setdefault("description", "")
    function["parameters"] = {"type": "object", "properties": {}, **function.get("parameters", {})}
    return {**tool, "function": function}


def plainest_form(tool: JsonObject) -> JsonObject:
    function = with_optional_fields(tool)["function"]
    description = _noted(function["description"], "Parameters", function["parameters"])
    return function_tool(function["name"], description, {"type": "object", "properties": {}, "required": []})


def _forms(tool: JsonObject, is_whole: IsWhole) -> Iterator[JsonObject]:
    yield tool
    function = with_optional_fields(tool)["function"]
    name, description = function["name"], function["description"]
    schema = {"type": "object", "properties": {}, **simplified(tool["function"].get("parameters", {}))}
    yield function_tool(name, description, schema)
    if isinstance(schema["properties"], dict):
        yield _by_parameter(name, description, schema, is_whole)


def _by_parameter(name: str, description: str, schema: JsonObject, is_whole: IsWhole) -> JsonObject:
    """Each parameter gets its first whole form. All else goes into the tool's description."""

    def shows(parameter: str, form: Any) -> bool:
        alone = {"type": "object", "properties": {parameter: form}, "required": []}
        return is_whole(function_tool(name, "", alone))

    shown: JsonObject = {}
    unshown: JsonObject = {}
    for position, (parameter, given) in enumerate(schema["properties"].items()):
        forms = _parameter_forms(given)
        if position < _MAX_TRIED_PARAMETERS:
            forms = next(([form] for form in forms if shows(parameter, form)), [])
        if forms:
            shown[parameter] = forms[-1]
        else:
            unshown[parameter] = given

    parameters = {"type": "object", "properties": shown, "required": []}
    rest = without(schema, "type", "properties", *_UNSAID)
    if isinstance(required := rest.get("required"), list) and all(isinstance(each, str) for each in required):
        parameters["required"] = [each for each in required if each in shown]
        rest["required"] = [each for each in required if each not in shown]
    rest["properties"] = unshown
    rest = {keyword: value for keyword, value in rest.items() if value and value != description}
    return function_tool(name, _noted(description, "More of the parameters", rest), parameters)


def _parameter_forms(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        described = {"description": "Any value." if schema else "Not allowed."}
        return [schema, described, {"type": "string", **described}]
    description = schema.get("description")
    rest = without(schema, *_UNSAID)
    if isinstance(description, str):
        del rest["description"]
    else:
        description = ""
    kind = _main_type(schema)
    if kind and rest.get("type") == kind:
        del rest["type"]
    noted = {"description": _noted(description, "Schema", rest)}
    forms = [schema, {**schema, "description": description}]
    if kind is None:
        return [*forms, noted, {"type": "object", **noted}]
    if kind == "array":
        return [*forms, {"type": kind, **noted}, {"type": kind, **noted, "items": {"type": "object"}}]
    return [*forms, {"type": kind, **noted}]


def _main_type(schema: Any) -> str | None:
    """The first type, other than null, that the schema names or implies."""
    match schema:
        case {"type": str(kind)}:
            kinds: list[Any] = [kind]
        case {"type": list(kinds)}:
            pass
        case {"anyOf": list(branches)} | {"oneOf": list(branches)} | {"allOf": list(branches)}:
            kinds = [_main_type(branch) for branch in branches]
        case {"enum": list(values)}:
            kinds = [json_type(value) for value in values]
        case {"const": value}:
            kinds = [json_type(value)]
        case _:
            kinds = []
    return next((kind for kind in kinds if isinstance(kind, str) and kind != "null"), None)


def _noted(description: str, label: str, schema: JsonObject) -> str:
    if not schema:
        return description
    return f"{description} {label}: {json.dumps(schema, ensure_ascii=False)}".lstrip()
