"""The scale of efforts, and how a family's templates are told whether, and how hard, to think."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import Literal, get_args

Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]
# Requests and templates also use the effort "none", which turns thinking off.
EffortOrNone = Literal["none", Effort]

# From the lowest to the highest.
EFFORTS: tuple[str, ...] = get_args(Effort)
_SCALE: tuple[str, ...] = get_args(EffortOrNone)


def nearest_effort(wanted: str, known: Iterable[str]) -> str:
    """The known effort that is nearest on the scale. Of two that are equally near, the higher."""
    highest_first = sorted(known, key=_SCALE.index, reverse=True)
    return min(highest_first, key=lambda effort: abs(_SCALE.index(effort) - _SCALE.index(wanted)))


@dataclass(frozen=True)
class Switch:
    """A template variable and its two values. None leaves the variable unset."""

    variable: str
    on: object = True
    off: object = False


@dataclass(frozen=True)
class Thinking:
    switches: tuple[Switch, ...] = (Switch("enable_thinking"), Switch("thinking"))
    # For each effort that the templates accept, the variables that ask for it.
    efforts: Mapping[str, Mapping[str, object]] = field(default_factory=dict)

    def variables(self, enabled: bool | None, effort: str | None, read: Set[str]) -> dict[str, object]:
        """The variables for a policy, of those that a template reads."""
        if effort == "none":
            enabled, effort = bool(enabled), None
        chosen: dict[str, object] = {}
        if enabled is not None:
            chosen = {switch.variable: switch.on if enabled else switch.off for switch in self.switches}
        if effort is not None and enabled is not False:
            chosen |= self._effort(effort)
        return {name: value for name, value in chosen.items() if name in read and value is not None}

    def _effort(self, effort: str) -> Mapping[str, object]:
        if not self.efforts:
            return {"reasoning_effort": effort}
        return self.efforts[nearest_effort(effort, self.efforts)]


def named_efforts(*names: str, variable: str = "reasoning_effort") -> dict[str, dict[str, object]]:
    """Efforts that a template takes by name."""
    return {name: {variable: name} for name in names}
