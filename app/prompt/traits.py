"""What a template can render without help."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class Form(Enum):
    """How a template takes a past call's arguments."""

    OBJECT = auto()
    TEXT = auto()
    EITHER = auto()


@dataclass(frozen=True)
class Traits:
    """The defaults describe the plainest template: user and assistant text, in turns."""

    string_roles: frozenset[str] = frozenset()
    parts_roles: frozenset[str] = frozenset()
    system: bool = False
    several_systems: bool = False
    late_system: bool = False
    developer: bool = False
    late_developer: bool = False
    repeated_user: bool = False
    repeated_assistant: bool = False
    assistant_first: bool = False
    no_user: bool = False
    reasoning_field: str | None = None
    refuses_reasoning: bool = False
    tools: bool = False
    bare_tools: bool = False
    """It takes a tool with no description and no parameters."""
    arguments: Form | None = None
    """None: it renders no past calls."""
    no_content: tuple[tuple[str, Any], ...] = ()
    """What stands for the content of a message that has only calls."""
    calls_first: bool = False
    parallel_calls: bool = False
    text_with_calls: bool = False
    text_with_answered_calls: bool = False
    text_with_later_calls: bool = False
    text_and_reasoning_with_calls: bool = False
    unnamed_results: bool = False
    orphan_results: bool = False

    def plainest(self) -> "Traits":
        """For a history that the template refused although it takes each piece of it."""
        kept = ("string_roles", "parts_roles", "system", "tools", "bare_tools")
        kept_reasoning = ("reasoning_field", "refuses_reasoning")
        return Traits(**{name: getattr(self, name) for name in kept + kept_reasoning})
