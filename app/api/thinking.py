"""Every spelling of `thinking`, read into one policy."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError, field_validator

from app.api import limits
from app.api.encoder import encode
from app.errors import Refusal
from app.generation.thinking import Mode, Thinking

EffortName = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def _folded(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number of tokens")
    return value


Effort = Annotated[EffortName, BeforeValidator(_folded)]
Budget = Annotated[int, Field(ge=-1, le=2**63 - 1), BeforeValidator(_not_boolean)]

_MODES: dict[str | None, Mode] = {"enabled": "on", "disabled": "off", "adaptive": "model"}
_TEMPLATE_KWARGS: dict[str, TypeAdapter[Any]] = {
    "enable_thinking": TypeAdapter(bool),
    "thinking": TypeAdapter(bool),
    "reasoning_effort": TypeAdapter(Effort),
}


class ThinkingOptions(BaseModel, extra="allow"):
    type: Annotated[Literal["enabled", "disabled", "adaptive"], BeforeValidator(_folded)] | None = None
    enable: bool | None = None
    enabled: bool | None = None
    budget_tokens: Budget | None = None

    def policy(self) -> Thinking:
        modes = {_MODES.get(self.type), _switch(self.enable), _switch(self.enabled)} - {None}
        if len(modes) > 1:
            raise Refusal("thinking: `type`, `enable` and `enabled` disagree.", param="thinking")
        if self.model_extra and not modes and self.budget_tokens is None:
            raise Refusal("thinking: give `type`, `enable`, `enabled` or `budget_tokens`.", param="thinking")
        return Thinking(modes.pop() if modes else None, budget=self.budget_tokens)


class ReasoningOptions(BaseModel):
    enabled: bool | None = None
    effort: Effort | None = None
    max_tokens: Budget | None = None
    exclude: bool | None = None

    def policy(self) -> Thinking:
        return row(self.enabled, self.effort, self.max_tokens, self.exclude)


class ThinkingFields(BaseModel):
    """In order of precedence."""

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    thinking: ThinkingOptions | bool | None = None
    enable_thinking: bool | None = None
    think: bool | Effort | None = None
    reasoning: ReasoningOptions | bool | None = None
    reasoning_effort: Effort | None = None
    thinking_token_budget: Budget | None = None
    thinking_budget: Budget | None = None
    include_reasoning: bool | None = None

    @field_validator("chat_template_kwargs")
    @classmethod
    def _within_limits(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        if len(kwargs) > limits.MAX_TEMPLATE_KWARGS or len(encode(kwargs)) > limits.MAX_TEMPLATE_KWARGS_BYTES:
            most = f"{limits.MAX_TEMPLATE_KWARGS} keys and {limits.MAX_TEMPLATE_KWARGS_BYTES} bytes"
            raise ValueError(f"The limit is {most}")
        return kwargs

    def thinking_policy(self) -> Thinking:
        if self.model_fields_set.isdisjoint(_FIELDS):
            return _SILENT
        rows = list(self._rows())
        mode, effort, budget, hidden = (
            next((value for each in rows if (value := getattr(each, part)) is not None), None)
            for part in ("mode", "effort", "budget", "hidden")
        )
        # A budget inside `thinking` or `reasoning` asks for thinking, unless something says otherwise.
        objects = [each.policy() for each in (self.thinking, self.reasoning) if isinstance(each, BaseModel)]
        if mode is None and any(each.budget for each in objects):
            mode = "on"
        return Thinking(mode, None if mode == "off" else effort, budget, hidden)

    def template_kwargs(self) -> dict[str, Any]:
        """Those that the policy has not taken over."""
        return {
            name: value for name, value in self.chat_template_kwargs.items() if name not in _TEMPLATE_KWARGS
        }

    def _rows(self) -> Iterator[Thinking]:
        enable_thinking, thinking, effort = map(self._template_kwarg, _TEMPLATE_KWARGS)
        yield row(thinking if enable_thinking is None else enable_thinking, effort)
        yield self.thinking.policy() if isinstance(self.thinking, ThinkingOptions) else row(self.thinking)
        yield row(self.enable_thinking)
        yield row(effort=self.think) if isinstance(self.think, str) else row(self.think)
        yield self.reasoning.policy() if isinstance(self.reasoning, ReasoningOptions) else row(self.reasoning)
        yield row(effort=self.reasoning_effort)
        yield row(budget=self.thinking_token_budget)
        yield row(budget=self.thinking_budget)
        yield row(hidden=None if self.include_reasoning is None else not self.include_reasoning)

    def _template_kwarg(self, name: str) -> Any:
        value = self.chat_template_kwargs.get(name)
        try:
            return None if value is None else _TEMPLATE_KWARGS[name].validate_python(value)
        except ValidationError as error:
            param = f"chat_template_kwargs.{name}"
            raise Refusal(f"{param}: {error.errors()[0]['msg']}.", param=param) from None


_FIELDS = frozenset(ThinkingFields.model_fields)
_SILENT = Thinking()


def row(
    enabled: bool | None = None,
    effort: str | None = None,
    budget: int | None = None,
    hidden: bool | None = None,
) -> Thinking:
    """What one field says. An effort also says whether to think at all."""
    if enabled is None and effort is not None:
        enabled = effort != "none"
    return Thinking(_switch(enabled), None if effort == "none" else effort, budget, hidden)


def _switch(enabled: bool | None) -> Mode | None:
    return None if enabled is None else "on" if enabled else "off"
