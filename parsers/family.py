"""A model family: everything that differs between output formats, as data."""

import hashlib
import re
import secrets
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal, get_args

from parsers.machine.table import Rule
from parsers.syntax import TAUGHT, CallSyntax, write_calls

Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]
# Requests and templates also use the effort "none", which turns thinking off.
EffortOrNone = Literal["none", Effort]

# From the lowest to the highest.
EFFORTS: tuple[str, ...] = get_args(Effort)
_SCALE: tuple[str, ...] = get_args(EffortOrNone)

_JSON_LINES = CallSyntax(
    before_name='{"name": "', after_name='", "arguments": ', after_arguments="}", separator="\n"
)


def nearest_effort(requested: str, known: Iterable[str]) -> str:
    """The known effort that is nearest on the scale. Of two that are equally near, the higher."""
    highest_first = sorted(known, key=_SCALE.index, reverse=True)
    return min(highest_first, key=lambda effort: abs(_SCALE.index(effort) - _SCALE.index(requested)))


@dataclass(frozen=True)
class Switch:
    """A template variable and its two values. None leaves the variable unset."""

    variable: str
    on: object = True
    off: object = False


@dataclass(frozen=True)
class Thinking:
    """The template variables that turn a family's thinking on and off, and set its effort."""

    switches: tuple[Switch, ...] = (Switch("enable_thinking"), Switch("thinking"))
    # For each effort that the templates accept, the variables that ask for it.
    efforts: Mapping[str, Mapping[str, object]] = field(default_factory=dict)

    def variables(self, enabled: bool | None, effort: str | None, read: Set[str]) -> dict[str, object]:
        """The variables that ask for this thinking and effort, among those in `read`."""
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
    """The `efforts` of a template that takes each one's name as the value of `variable`."""
    return {name: {variable: name} for name in names}


@dataclass(frozen=True)
class Reasoning:
    """How a family marks its reasoning."""

    opener: str = "<think>"
    # The text that ends reasoning and leads to the answer.
    closer: str = "</think>"
    # Other texts with which a prompt leads straight to the answer.
    answer_openers: tuple[str, ...] = ()
    # Further rules by state, tried before the others. A new name makes a new state of content.
    rules: Mapping[str, tuple[Rule, ...]] = field(default_factory=dict)
    # Other texts with which a prompt opens the reasoning. Their closers go in `rules`.
    other_openers: tuple[str, ...] = ()

    @property
    def openers(self) -> list[str]:
        """Every text that opens the reasoning, without the whitespace around it."""
        return [opener.strip() for opener in (self.opener, *self.other_openers)]


@dataclass(frozen=True)
class CallIds:
    """The form of a family's call ids.

    `form` may hold `{name}`, `{index}` and `{random}`, which is `length` hexadecimal digits.
    """

    form: str = "call_{random}"
    length: int = 24
    # A regular expression for the ids that the family's templates and models accept.
    accepted: str = r"(?s).+"

    def new(self, name: str, index: int, seed: str | None = None) -> str:
        """An id for a new call. It is random or, with a `seed`, derived from that and from `index`."""
        source = secrets.token_bytes() if seed is None else f"{seed}:{index}".encode()
        digits = hashlib.shake_128(source).hexdigest(self.length)[: self.length]
        return self.form.format(name=name, index=index, random=digits)

    def repair(self, call_id: str, name: str, index: int) -> str:
        """`call_id` if the family accepts it, and otherwise one of its form that is made from it.

        The result is stable, so that a call and its result still match and prompts stay cached.
        """
        if re.fullmatch(self.accepted, call_id):
            return call_id
        digest = hashlib.sha256((call_id or f"{name}:{index}").encode(errors="replace")).hexdigest()
        return self.form.format(name=name, index=index, random=digest[: self.length])


@dataclass(frozen=True, eq=False, kw_only=True)
class Family:
    """The output format of some models, and how to recognise them. See docs/adding-a-family.md."""

    name: str
    reasoning: Reasoning | None = None
    calls: CallSyntax | None = None
    thinking: Thinking = field(default_factory=Thinking)
    call_ids: CallIds = field(default_factory=CallIds)
    # The text with which a prompt begins the assistant's turn. A server learns it from the template.
    header: str = ""
    # An unusual key under which the template reads a message's reasoning. A server learns that too.
    reasoning_key: str = ""
    # A template is this family's when it holds every text of one fingerprint.
    fingerprints: tuple[tuple[str, ...], ...] = ()
    architectures: tuple[str, ...] = ()
    # Where set, a template that holds none of these texts belongs to a model that doesn't reason.
    reasoning_signs: tuple[str, ...] = ()
    # The names that vLLM's two flags have for this family.
    reasoning_parsers: tuple[str, ...] = ()
    tool_call_parsers: tuple[str, ...] = ()

    def variant(self, name: str, **changes: Any) -> "Family":
        """A family with this one's format, but not its fingerprints, architectures or other names."""
        own = ("fingerprints", "architectures", "reasoning_parsers", "tool_call_parsers")
        fields: dict[str, Any] = dict.fromkeys(own, ()) | changes
        return replace(self, name=name, **fields)

    @property
    def has_calls(self) -> bool:
        return self.calls is not None

    @property
    def efforts(self) -> tuple[str, ...]:
        return tuple(self.thinking.efforts)

    def thinking_variables(
        self, enabled: bool | None, effort: str | None, variables: Set[str]
    ) -> dict[str, Any]:
        """The template variables that ask for this, among the `variables` that the template reads."""
        return self.thinking.variables(enabled, effort, variables)

    def new_call_id(self, name: str, index: int, seed: str | None = None) -> str:
        return self.call_ids.new(name, index, seed)

    def repair_call_id(self, call_id: str, name: str, index: int) -> str:
        return self.call_ids.repair(call_id, name, index)

    def write_calls(self, calls: Iterable[tuple[str, Mapping[str, Any], str | None]]) -> str:
        """Write calls, each a name, arguments and an id. With no syntax, each is a line of JSON."""
        return write_calls(self.calls or _JSON_LINES, calls)


@lru_cache(maxsize=64)
def with_calls(family: Family) -> Family:
    """The family itself or, if it has no syntax for calls, one with the syntax that a prompt can teach."""
    if family.has_calls:
        return family
    return replace(family, calls=TAUGHT)
