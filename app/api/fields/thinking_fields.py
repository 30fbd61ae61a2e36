"""The fields with which clients control thinking, in each provider's spelling, read into one policy."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError, field_validator

from app.api import limits
from app.api.fields.request_body import RequestObject
from app.errors import ApiError
from app.generation.task import NO_LIMIT, Mode, ThinkingPolicy
from parsers.family import EffortOrNone

_MAX_INT64 = 2**63 - 1
_Value = TypeVar("_Value")
_SAYS_NOTHING = ThinkingPolicy()


def _lowered(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip().lower()
    return value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number of tokens")
    return value


Effort = Annotated[EffortOrNone, BeforeValidator(_lowered)]
Budget = Annotated[int, Field(ge=NO_LIMIT, le=_MAX_INT64), BeforeValidator(_not_boolean)]

_MODES: dict[str | None, Mode] = {"enabled": "on", "disabled": "off", "adaptive": "model"}
_MODE_OF_SWITCH: dict[bool | None, Mode | None] = {True: "on", False: "off", None: None}
# The template kwargs that belong to the policy.
_TEMPLATE_KWARGS: dict[str, TypeAdapter[Any]] = {
    "enable_thinking": TypeAdapter(bool),
    "thinking": TypeAdapter(bool),
    "reasoning_effort": TypeAdapter(Effort),
}


class ThinkingOptions(RequestObject, extra="allow"):
    """`thinking` as an object, as Anthropic's clients and others write it."""

    type: Annotated[Literal["enabled", "disabled", "adaptive"], BeforeValidator(_lowered)] | None = None
    enable: bool | None = None
    enabled: bool | None = None
    budget_tokens: Budget | None = None

    def policy(self) -> ThinkingPolicy:
        modes = {_MODES.get(self.type), _MODE_OF_SWITCH[self.enable], _MODE_OF_SWITCH[self.enabled]} - {None}
        if len(modes) > 1:
            raise ApiError("thinking: `type`, `enable` and `enabled` disagree.", param="thinking")
        if self.model_extra and not modes and self.budget_tokens is None:
            raise ApiError("thinking: give `type`, `enable`, `enabled` or `budget_tokens`.", param="thinking")
        return ThinkingPolicy(_first_given(modes), budget=self.budget_tokens)


class ReasoningOptions(RequestObject):
    """`reasoning` as an object, as OpenAI's and OpenRouter's clients write it."""

    enabled: bool | None = None
    effort: Effort | None = None
    max_tokens: Budget | None = None
    exclude: bool | None = None

    def policy(self) -> ThinkingPolicy:
        return _policy(enabled=self.enabled, effort=self.effort, budget=self.max_tokens, hidden=self.exclude)


class ThinkingFields(BaseModel):
    """The fields that control thinking, in order of precedence."""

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
        size = len(msgspec.json.encode(kwargs))
        if len(kwargs) > limits.MAX_TEMPLATE_KWARGS or size > limits.MAX_TEMPLATE_KWARGS_BYTES:
            limit = f"{limits.MAX_TEMPLATE_KWARGS} keys and {limits.MAX_TEMPLATE_KWARGS_BYTES} bytes"
            raise ValueError(f"The limit is {limit}")
        return kwargs

    def thinking_policy(self) -> ThinkingPolicy:
        """Merge the fields into one policy. Each part comes from the first field that speaks of it."""
        policies = self._policies_by_field()
        if not policies:
            return _SAYS_NOTHING
        mode = _first_given(policy.mode for policy in policies)
        effort = _first_given(policy.effort for policy in policies)
        budget = _first_given(policy.budget for policy in policies)
        hidden = _first_given(policy.hidden for policy in policies)
        # A budget inside `thinking` or `reasoning` asks for thinking, unless something says otherwise.
        if mode is None and (_policy_of(self.thinking).budget or _policy_of(self.reasoning).budget):
            mode = "on"
        if mode == "off":
            effort = None
        return ThinkingPolicy(mode, effort, budget, hidden)

    def refuse_ids_of_withheld_reasoning(self) -> None:
        """Raise a 400 for `return_token_ids` if the request says that it must not be given the reasoning.

        Anthropic's `thinking.display` says only what an agent shows its user, so that doesn't count.
        """
        if _first_given([_policy_of(self.reasoning).hidden, self.include_reasoning is False]):
            raise ApiError("return_token_ids would show the hidden reasoning.", param="return_token_ids")

    def template_kwargs(self) -> dict[str, Any]:
        """The `chat_template_kwargs` that the policy has not taken over."""
        return {
            name: value for name, value in self.chat_template_kwargs.items() if name not in _TEMPLATE_KWARGS
        }

    def _effort(self) -> str | None:
        """The effort at the rank of `reasoning_effort`, which a protocol may also spell in its own way."""
        return self.reasoning_effort

    def _policies_by_field(self) -> list[ThinkingPolicy]:
        """The policy of each field that is given, in order of precedence."""
        policies = []
        if self.chat_template_kwargs:
            switch = _first_given([self._template_kwarg("enable_thinking"), self._template_kwarg("thinking")])
            policies.append(_policy(enabled=switch, effort=self._template_kwarg("reasoning_effort")))
        for field in (self.thinking, self.enable_thinking, self.think, self.reasoning, self._effort()):
            if field is not None:
                policies.append(_policy_of(field))
        for budget in (self.thinking_token_budget, self.thinking_budget):
            if budget is not None:
                policies.append(_policy(budget=budget))
        if self.include_reasoning is not None:
            policies.append(_policy(hidden=not self.include_reasoning))
        return policies

    def _template_kwarg(self, name: str) -> Any:
        value = self.chat_template_kwargs.get(name)
        if value is None:
            return None
        try:
            return _TEMPLATE_KWARGS[name].validate_python(value)
        except ValidationError as error:
            param = f"chat_template_kwargs.{name}"
            raise ApiError(f"{param}: {error.errors()[0]['msg']}.", param=param) from None


def _policy_of(field: ThinkingOptions | ReasoningOptions | bool | str | None) -> ThinkingPolicy:
    """What a field says that is a switch, an effort or an object."""
    if field is None or isinstance(field, bool):
        return _policy(enabled=field)
    if isinstance(field, str):
        return _policy(effort=field)
    return field.policy()


def _policy(
    *,
    enabled: bool | None = None,
    effort: str | None = None,
    budget: int | None = None,
    hidden: bool | None = None,
) -> ThinkingPolicy:
    """What one field says. An effort also says whether to think at all."""
    if enabled is None and effort is not None:
        enabled = effort != "none"
    if effort == "none":
        effort = None
    return ThinkingPolicy(_MODE_OF_SWITCH[enabled], effort, budget, hidden)


def _first_given(values: Iterable[_Value | None]) -> _Value | None:
    for value in values:
        if value is not None:
            return value
    return None
