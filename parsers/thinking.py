"""How a family's templates are told whether, and how hard, to think."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

_SCALE = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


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
        wanted = _SCALE.index(effort)
        # Of two efforts that are as near, the higher is taken.
        nearest = min(self.efforts, key=lambda name: abs(_SCALE.index(name) - wanted - 0.1))
        return self.efforts[nearest]


def named_efforts(*names: str, variable: str = "reasoning_effort") -> dict[str, dict[str, object]]:
    """Efforts that a template takes by name."""
    return {name: {variable: name} for name in names}
