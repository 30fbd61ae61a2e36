"""The thinking policy: what a request asks for, and what that comes to for a model and a server."""

from dataclasses import dataclass
from typing import Literal

from app.settings import Settings

Mode = Literal["on", "off", "model"]
NO_LIMIT = -1
_EFFORT_BUDGETS: dict[str, int] = {"minimal": 256, "low": 1024, "medium": 4096}


@dataclass(frozen=True, slots=True)
class ThinkingPolicy:
    """None is a part that the request leaves open."""

    mode: Mode | None = None
    effort: str | None = None
    budget: int | None = None
    hidden: bool | None = None

    def switch(self, settings: Settings) -> bool | None:
        """What the template is told. None leaves it to the model."""
        mode = self.mode or settings.default_thinking
        return None if mode == "model" else mode == "on"

    def token_budget(self, settings: Settings, template_reads_effort: bool) -> int | None:
        budget = self.budget
        if budget is None and self.effort and not template_reads_effort:
            budget = (_EFFORT_BUDGETS | settings.effort_budgets).get(self.effort)
        limits = (budget, settings.max_thinking_tokens)
        return min((limit for limit in limits if limit is not None and limit != NO_LIMIT), default=None)

    def answer_reserve(self, settings: Settings, max_tokens: int | None) -> int:
        """How many of the request's tokens are kept for the answer."""
        if max_tokens is None or self.budget is not None:
            return 0
        return min(max_tokens // 4, settings.answer_reserve)
