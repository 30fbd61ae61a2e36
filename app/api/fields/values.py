"""Values of a history that its models can't type: past arguments, and the fields of some types of item."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidatorFunctionWrapHandler, WrapValidator

from app.api import limits
from app.errors import ApiError
from app.prompt import HistoryCall


def only_known_types(is_known: Callable[[str], bool]) -> WrapValidator:
    """Lets an item of any other `type` through as it is, since it may use our keys for other things."""

    def validate(item: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(item, dict):
            kind = item.get("type")
            if kind and isinstance(kind, str) and not is_known(kind):
                return item
        return handler(item)

    return WrapValidator(validate)


def read_call(call_id: str | None, name: str, arguments: Any) -> HistoryCall:
    """Arguments may be an object or its JSON text. A model may have written anything, so none are refused.

    A text has been weighed by `ContentReader.arguments`.
    """
    if isinstance(arguments, dict):
        return HistoryCall(name, arguments, call_id)
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    if text.strip() in ("", "null"):
        return HistoryCall(name, {}, call_id)
    try:
        values = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict) or _is_too_deep(values):
        values = {"raw_arguments": text}
    return HistoryCall(name, values, call_id, arguments_text=text)


def _is_too_deep(values: Any) -> bool:
    """JSON inside a string escapes the body's limit on depth."""
    level = [values]
    for _ in range(limits.MAX_JSON_DEPTH):
        members: list[Any] = []
        for container in level:
            members += container.values() if isinstance(container, dict) else container
        level = [member for member in members if isinstance(member, dict | list)]
        if not level:
            return False
    return True


def required_string(item: Mapping[str, Any], key: str, where: str) -> str:
    """For a key that only some types of item need, which their shared model can't demand."""
    value = item.get(key)
    if not isinstance(value, str):
        raise ApiError(f"{where}.{key} is needed, as a string.", param=f"{where}.{key}")
    return value
