"""From a body's bytes to its pydantic model, or to an error that says what is wrong with them."""

import re
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from app.decoding import UndecodableBody as UndecodableBody
from app.decoding import check_depth, decode_body, normalize_json
from app.decoding import check_weight as check_weight
from app.errors import ApiError

Body = TypeVar("Body", bound=BaseModel)


def parse(data: bytes, model: type[Body]) -> Body:
    """Decode and validate a body that has passed `check_weight`."""
    return validate(decode_body(normalize_json(data)), model)


def validate(value: dict[str, Any], model: type[Body]) -> Body:
    check_depth(value)
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise _explain(error) from None


def _explain(error: ValidationError) -> ApiError:
    """One message, for the first field at fault.

    Pydantic reports a problem for each branch of a union. The branch that got furthest into the value is
    the one that the client meant.
    """
    problems = error.errors(include_url=False, include_input=False, include_context=False)
    field = problems[0]["loc"][:1]
    problem = max((each for each in problems if each["loc"][:1] == field), key=_progress)
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")[:500]
    if param := _param(problem["loc"]):
        return ApiError(f"{param}: {message}.", param=param)
    return ApiError(f"{message}.")


def _progress(problem: ErrorDetails) -> tuple[int, bool]:
    return len(problem["loc"]), not problem["type"].endswith("_type")


def _param(location: tuple[int | str, ...]) -> str:
    """As in `messages[0].role`. Pydantic puts the names of union branches among those of fields."""
    param = ""
    for step in location:
        if isinstance(step, int):
            param += f"[{step}]"
        elif re.fullmatch(r"[a-z_][a-z0-9_]{0,63}", step) and step not in ("str", "int", "bool", "float"):
            param += f".{step}"
    return param.lstrip(".")
