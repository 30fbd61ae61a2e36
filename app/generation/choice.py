"""One choice of a reply: it takes the engine's outputs for its sequence, and decides how it ends."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from app import metrics
from app.engine.orders import Ending
from app.errors import Refusal
from app.generation.composer import Composer
from app.generation.delta import Delta
from app.generation.planning import Plan
from logprobs import Rows, read_rows
from parsers import Kind

if TYPE_CHECKING:
    from app.generation.generation import Generation

FinishReason = Literal["stop", "length", "tool_calls"]


def _nowhere(choice: "Choice", deltas: list[Delta]) -> None:
    pass


class Choice:
    def __init__(self, generation: "Generation", plan: Plan, index: int, sequence_id: str) -> None:
        task = generation.task
        self.index = index
        self.plan = plan
        self.sequence_id = sequence_id
        self.finish_reason: FinishReason | None = None
        # The stop string that matched, or the stop token if it wasn't EOS.
        self.stop_reason: str | int | None = None
        self.content_fallback = False
        self.cached_tokens = 0
        self.prompt_scores: Any = None
        # The tokens behind the deltas that are being delivered.
        self.new_tokens: list[int] = []
        # Without cycles, a request's prompt is freed when it ends and not at some later collection.
        self._generation: Generation = weakref.proxy(generation)
        self.deliver: Callable[[Choice, list[Delta]], None] = _nowhere
        self._composer = Composer(task, plan.new_parser(), plan.family, plan.prompt.past_calls)
        self._top = task.sampling.logprobs or 0
        self._scores_only = task.max_tokens == 0

    @property
    def leads(self) -> bool:
        """Whether this is the first choice of its prompt."""
        return self.index % self.plan.order.n == 0

    @property
    def tokens(self) -> int:
        return self._composer.tokens

    @property
    def reasoning_tokens(self) -> int:
        return self._composer.parser.reasoning_tokens

    @property
    def cumulative_logprob(self) -> float | None:
        return self._composer.aligner.cumulative_logprob if self._composer.aligner else None

    def begin(self, cached_tokens: int, prompt_rows: Rows | None) -> None:
        self.cached_tokens = cached_tokens
        if self.leads:
            self._generation.prefilled(self)

    def advance(self, tokens: list[int], rows: Rows | None, ending: Ending | None) -> None:
        composer = self._composer
        if rows is not None and composer.aligner is None:
            rows = None
        deltas: list[Delta] = []
        if len(tokens) == 1 and ending is None:
            composer.read(tokens[0], read_rows(rows, self._top)[0] if rows else None, deltas)
            self.new_tokens = tokens
        else:
            self._read(tokens, rows, ending, deltas)
        if ending or composer.stopped:
            self._finish(None if composer.stopped else ending, deltas)
            self._generation.finished(self, deltas)
        else:
            self.deliver(self, deltas)

    def detach(self) -> None:
        self.deliver = _nowhere

    def fail(self, refusal: Refusal) -> None:
        self._generation.fail(refusal)

    def _read(self, tokens: list[int], rows: Rows | None, ending: Ending | None, deltas: list[Delta]) -> None:
        composer, before = self._composer, self._composer.tokens
        entries = read_rows(rows, self._top) if rows else None
        stop_at = -1
        if ending and not ending.truncated:
            asked = self._generation.task.sampling.stop_token_ids or ()
            shown = self._generation.task.include_stop and ending.stop_token in asked
            stop_at = -1 if shown else len(tokens) - 1
        for at, token in enumerate(() if self._scores_only else tokens):
            composer.read(None if at == stop_at else token, entries[at] if entries else None, deltas)
            if composer.stopped:
                break
        self.new_tokens = tokens[: composer.tokens - before]

    def _finish(self, ending: Ending | None, deltas: list[Delta]) -> None:
        composer = self._composer
        truncated = self._scores_only or bool(ending and ending.truncated)
        composer.finish(truncated, deltas)
        if composer.stopped:
            truncated, self.stop_reason = False, composer.stops.matched if composer.stops else None
        elif ending and not truncated:
            self.stop_reason = ending.stop_token
        self.finish_reason = "length" if truncated else "tool_calls" if composer.calls else "stop"
        if not (composer.has_content or composer.calls) and self._generation.falls_back:
            self._fall_back(deltas)
        self._count()

    def _fall_back(self, deltas: list[Delta]) -> None:
        if line := "".join(self._composer.reasoning).rstrip().rpartition("\n")[2].strip():
            deltas.append(Delta(Kind.CONTENT, line))
            self.content_fallback = True

    def _count(self) -> None:
        for counter, amount in (
            (metrics.REASONING_TOKENS, self.reasoning_tokens),
            (metrics.BUDGET_HITS, self._hit_budget()),
            (metrics.CONTENT_FALLBACKS, self.content_fallback),
            (metrics.TOOL_CALLS, self._composer.calls),
            (metrics.MALFORMED_CALLS, self._composer.parser.mended_calls),
        ):
            if amount:
                counter.inc(amount)

    def _hit_budget(self) -> bool:
        if (limit := self.plan.order.thinking_limit) is None:
            return False
        opened = 0 if limit.starts_open else len(limit.opener)
        allowed = (limit.budget, None if limit.close_by is None else limit.close_by - opened)
        return any(most is not None and self.reasoning_tokens >= most for most in allowed)
