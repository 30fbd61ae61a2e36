"""Prints a family as the Python that would declare it."""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from typing import Any

from parsers.family import Family
from parsers.machine import markers

_WIDTH = 100
_CONSTANTS = ("END", "GAP", "BLANKS", "DIGITS", "QUOTE", "WORD", "LABEL", "NAME", "ID", "KEY")
_MACHINE_MODULES = ("parsers.machine.markers", "parsers.machine.table")


def declaration(family: Family) -> str:
    """The source of a module that sets `FAMILY` to an equal family."""
    given = _changed_fields(family)
    printer = _Printer()
    text = printer.call(family, given, 0)
    imports = [
        f"from {module} import {', '.join(sorted(names))}"
        for module, names in sorted(printer.imports.items())
    ]
    return "\n".join([*imports, "", f"FAMILY = {text}"])


class _Printer:
    """Writes values as Python, and collects the imports that they need.

    Unlike `repr`, it leaves out defaults and names the machine's constants.
    """

    def __init__(self) -> None:
        self.imports: dict[str, set[str]] = {}

    def text(self, value: Any, depth: int) -> str:
        for name in _CONSTANTS:
            if value is getattr(markers, name):
                return self._imported(markers.__name__, name)
        inner = depth + 1
        if isinstance(value, Enum):
            return f"{self._class_name(value)}.{value.name}"
        if isinstance(value, markers.Either):
            options = [self.text(option, inner) for option in value.options]
            return _listed(f"{self._class_name(value)}(", options, ")", depth)
        if is_dataclass(value):
            return self.call(value, _changed_fields(value), depth)
        if isinstance(value, Mapping):
            return _listed(
                "{", [f"{key!r}: {self.text(item, inner)}" for key, item in value.items()], "}", depth
            )
        if isinstance(value, tuple) and len(value) == 1:
            return f"({self.text(value[0], depth)},)"
        if isinstance(value, tuple):
            return _listed("(", [self.text(item, inner) for item in value], ")", depth)
        return repr(value)

    def call(self, value: object, given: Mapping[str, Any], depth: int) -> str:
        arguments = [f"{name}={self.text(item, depth + 1)}" for name, item in given.items()]
        return _listed(f"{self._class_name(value)}(", arguments, ")", depth)

    def _class_name(self, value: object) -> str:
        kind = type(value)
        module = kind.__module__ if kind.__module__ in _MACHINE_MODULES else "parsers"
        return self._imported(module, kind.__name__)

    def _imported(self, module: str, name: str) -> str:
        self.imports.setdefault(module, set()).add(name)
        return name


def _changed_fields(value: Any) -> dict[str, Any]:
    changed = {}
    for field in fields(value):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if getattr(value, field.name) != default:
            changed[field.name] = getattr(value, field.name)
    return changed


def _listed(opener: str, items: list[str], closer: str, depth: int) -> str:
    """The items in brackets: on one line where that fits, and otherwise one a line."""
    indent = "    " * depth
    line = opener + ", ".join(items) + closer
    if "\n" not in line and len(indent + line) <= _WIDTH - 20:
        return line
    return opener + "".join(f"\n{indent}    {item}," for item in items) + f"\n{indent}{closer}"
