"""The tools that a request declares."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from parsers.schema import Schema

# OpenAI's models learned their tools in this namespace, and others learned from their transcripts.
_NAMESPACE = "functions."
# The index of an id, or the slash of a self-closing tag.
_SUFFIX = re.compile(r"(:[0-9]*|\s*/)\Z")


class Tools(Mapping[str, Any]):
    """Each tool's schema, by name. Parsers that are given the same `Tools` read each schema once among them.

    A schema is read when its tool is first called, unless `index` has done so.
    """

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self._parameters = parameters
        self._schemas: dict[str, Schema] = {}

    def __getitem__(self, name: str) -> Any:
        return self._parameters[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)

    def __contains__(self, name: object) -> bool:
        return name in self._parameters

    def index(self, name: str, checkpoint: Callable[[], None]) -> None:
        """Do now all the reading that grows with the size of a tool's schema. `checkpoint` may raise."""
        self._schemas[name] = Schema.of(self._parameters[name], checkpoint)

    def has_name_beginning(self, text: str) -> bool:
        return any(name.startswith(text) for name in self._parameters)

    def meant_by(self, written: str, before_name: str = "") -> str:
        """The declared tool that is left once markup is off the name's edges, or else the name itself."""
        if written in self:
            return written
        name = _SUFFIX.sub("", written)
        for prefix in (before_name.strip(), before_name.partition("<")[0], _NAMESPACE, "="):
            if name not in self:
                name = name.removeprefix(prefix)
        if name in self:
            return name
        return written

    def schema(self, name: str) -> Schema:
        if name not in self._schemas:
            self._schemas[name] = Schema.of(self._parameters.get(name))
        return self._schemas[name]
