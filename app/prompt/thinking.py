"""The thinking policy as the variables that one template reads."""

import re
from collections.abc import Callable, Set

from app.prompt.types import Json
from parsers import Family

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_SWITCHES = ("enable_thinking", "thinking")
_EFFORT_NAMES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_USUAL_EFFORTS = ("low", "medium", "high")
_NONSENSE = "quixotic"


class Thinking:
    """`render` gives a sample prompt for some variables, or nothing when the template refuses them."""

    def __init__(self, render: Callable[[Json], str], names: Set[str], family: Family) -> None:
        self._render = render
        self._names = names
        self._family = family
        self._switches = [
            name for name in _SWITCHES if name in names and render({name: True}) != render({name: False})
        ]
        self._effort_name = next((name for name in _EFFORT_NAMES if name in names), "")
        self.efforts = self._understood_efforts() if self._effort_name else ()
        self._has_switch = render(self._switched(True)) != render(self._switched(False))
        self._off = self._off_effort()
        self._table = {
            (on, effort): self._variables(on, effort)
            for on in (None, True, False)
            for effort in (None, *EFFORTS)
        }
        self.reads_effort = len({render(self._table[True, effort]) for effort in EFFORTS}) > 1 or bool(
            self.efforts
        )

    def variables(self, enabled: bool | None, effort: str | None) -> Json:
        return self._table[(False, None) if effort == "none" else (enabled, effort)]

    def _switched(self, enabled: bool | None, effort: str | None = None) -> Json:
        variables = {} if enabled is None else dict.fromkeys(self._switches, enabled)
        variables |= self._family.thinking_variables(enabled, effort, self._names)
        # A family speaks for many templates. Which efforts this one takes is found by trying them.
        variables.pop(self._effort_name, None)
        return variables

    def _with_effort(self, effort: str) -> str:
        return self._render({**self._switched(True), self._effort_name: effort})

    def _understood_efforts(self) -> tuple[str, ...]:
        fallback = self._with_effort(_NONSENSE)
        if _NONSENSE in fallback.lower():
            return tuple(effort for effort in self._family.efforts if effort in EFFORTS) or _USUAL_EFFORTS
        prompts = {effort: text for effort in EFFORTS if (text := self._with_effort(effort))}
        if set(prompts.values()) <= {self._render(self._switched(True))}:
            return ()
        # An unknown effort is read as the default one, which the prompt usually names.
        alike = [effort for effort, text in prompts.items() if text == fallback]
        default = [
            effort for effort in alike if re.search(rf"\b{effort}\b", fallback, re.IGNORECASE)
        ] or alike
        return tuple(effort for effort in prompts if effort not in alike or effort in default)

    def _off_effort(self) -> str | None:
        """For a template whose only control is its effort: "none" if it knows that, or else the lowest."""
        if self._has_switch or not self.efforts:
            return None
        off, fallback = self._with_effort("none"), self._with_effort(_NONSENSE)
        known = off and off != fallback and _NONSENSE not in fallback.lower()
        return "none" if known else self.efforts[0]

    def _variables(self, enabled: bool | None, effort: str | None) -> Json:
        variables = self._switched(enabled, None if enabled is False else effort)
        if enabled is False:
            return variables | ({self._effort_name: self._off} if self._off else {})
        if (
            enabled
            and not effort
            and self._off == "none"
            and self._render(variables) == self._with_effort("none")
        ):
            effort = "high"
        if effort and self.efforts:
            variables[self._effort_name] = _nearest(effort, self.efforts)
        return variables


def _nearest(effort: str, known: tuple[str, ...]) -> str:
    """Of two that are equally near, the higher."""
    return min(reversed(known), key=lambda other: abs(EFFORTS.index(other) - EFFORTS.index(effort)))
