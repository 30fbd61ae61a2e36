"""The base of every request body, and its tables of the known fields that this server can't honour.

Such a field is refused if a reply that ignored it would mislead the client, and reported otherwise.
"""

from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import ConfigDict, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from app.api.fields.nulls import RequestObject
from app.api.limits import MAX_OPTIONS, at_most
from app.errors import ApiError


class Unsupported(NamedTuple):
    """A field that gets a 400."""

    advice: str = ""
    """What the client can do instead."""
    harmless: Sequence[Any] = ()
    """The values that ask for nothing, and so are accepted."""


class Reported(NamedTuple):
    """A field that has no effect, which `x-request-adjusted` says."""

    holds: str = "null"
    """The value that is in effect."""
    harmless: Sequence[Any] = ("", [], {})
    """The values that ask for nothing, and so are not reported."""


OFF = Reported("false", harmless=[False])


class RequestBody(RequestObject):
    """Unknown fields are ignored. Known ones that can't be honoured are refused or reported."""

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())
    unsupported: ClassVar[dict[str, Unsupported]] = {}
    # By path, as in `reasoning.context`. Through a list, as in `tools.defer_loading`, it means any member.
    reported: ClassVar[dict[str, Reported]] = {}

    model: str | None = None

    # Always set by `_check_tables`, never by the client.
    without_effect: SkipJsonSchema[Annotated[dict[str, str], at_most(MAX_OPTIONS)]] = Field({}, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _check_tables(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if not cls.unsupported.keys().isdisjoint(data):
            _refuse_unsupported(data, cls.unsupported)
        without_effect = {}
        for name, path, field in _reported_rows(cls):
            if name in data and _asks(data, path, field.harmless):
                without_effect[path] = field.holds
        return {**data, "without_effect": without_effect}

    def not_served(self) -> dict[str, object]:
        """Entries for `Task.adjusted`."""
        return dict(self.without_effect)


def _refuse_unsupported(fields: dict[str, Any], table: dict[str, Unsupported]) -> None:
    for name, refused in table.items():
        if fields.get(name) is not None and fields[name] not in refused.harmless:
            raise ApiError(f"{name} is not supported. {refused.advice}".strip(), param=name)


@cache
def _reported_rows(model: type[RequestBody]) -> list[tuple[str, str, Reported]]:
    """Each path with the field at its start."""
    return [(path.partition(".")[0], path, field) for path, field in model.reported.items()]


def _asks(fields: dict[str, Any], path: str, harmless: Sequence[Any]) -> bool:
    name, _, rest = path.partition(".")
    value = fields.get(name)
    if value is None:
        return False
    if not rest:
        return value not in harmless
    members = value if isinstance(value, list) else [value]
    return any(_asks(member, rest, harmless) for member in members if isinstance(member, dict))
