"""Null means absent, in every object of a request.

Many clients write null for each field that they leave unset. A pydantic model gets the rule from
`RequestObject`. The `TypedDict`s of a history, which are cheaper to validate, allow None for every optional
key and are read with `get`. Data that is the client's own, such as a schema or a call's arguments, keeps its
nulls.
"""

from typing import Any

from pydantic import BaseModel, model_validator

from app.json_types import JsonObject


def without_nulls(fields: JsonObject) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}


class RequestObject(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return without_nulls(data)
        return data
