"""The types that go into a grammar and come out of it: what a request asks of the output, in any protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from app.engine.constraints import Grammar
from app.errors import ApiError
from app.prompt import Tool
from parsers import Family, Start


@dataclass(frozen=True)
class Format:
    """The form of the answer. `param` is the field of the request that a refusal names.

    `compact` JSON has no whitespace between its tokens.
    """

    kind: Literal["json_object", "json_schema", "regex", "choice", "grammar", "structural_tag"]
    value: Any = None
    param: str = "response_format"
    compact: bool = False


@dataclass(frozen=True)
class ToolUse:
    """Which tools the model may or must call.

    `tools` are those that may be called, and `name` is the one that must be. They are `narrowed` if the
    prompt shows others, which may not be called. `strict_level` is the operator's.
    """

    tools: Sequence[Tool]
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None
    parallel: bool = True
    narrowed: bool = False
    strict_level: Literal["auto", "function", "parameter"] = "auto"

    @property
    def offered(self) -> bool:
        """Whether the model may call a tool."""
        return bool(self.tools) and self.mode != "none"

    @property
    def forced(self) -> bool:
        """Whether the model must call a tool."""
        return self.offered and (self.mode == "required" or self.name is not None)

    def is_strict(self, tool: Tool) -> bool:
        """Whether the tool's arguments must fit its schema, or its input its grammar."""
        return bool(tool.strict or tool.grammar) or self.strict_level == "parameter"


@dataclass(frozen=True)
class GrammarRequest:
    """All that a grammar depends on. `start` is where the prompt leaves the reasoning."""

    family: Family
    start: Start
    use: ToolUse | None
    format: Format | None
    mid_answer: bool = False
    """The prompt has text of the answer, so the output is content from its first character."""


@dataclass(frozen=True)
class Constraint:
    """A compiled grammar, with the keywords that it relaxes and the values that must be validated."""

    grammar: Grammar
    relaxed: tuple[str, ...]
    validates_answer: bool
    validated_tools: frozenset[str]


def needs_grammar(use: ToolUse | None, format: Format | None) -> bool:
    """Whether the request asks for anything that only a grammar can guarantee."""
    if format is not None:
        return True
    if use is None or not use.offered:
        return False
    if use.forced or use.narrowed or not use.parallel or use.strict_level != "auto":
        return True
    return any(map(use.is_strict, use.tools))


def refusal(noun: str, param: str, error: Exception) -> ApiError:
    """The 400 for a schema or a grammar that can't be enforced."""
    return ApiError(f"The {noun} in {param} can't be enforced: {cause_of(error)}.", param=param)


def cause_of(error: Exception) -> str:
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
