"""One choice of a reply: it reads its sequence's tokens, keeps them, and decides how it ends."""

from array import array
from time import perf_counter
from typing import Any, Literal

from app import metrics
from app.engine.engine_request import Ending
from app.engine.forced_tokens import ForcedTokens
from app.generation.aux_log import AuxLog
from app.generation.delta import Block, Delta, fallback_content
from app.generation.delta_builder import DeltaBuilder
from app.generation.disaggregation import for_next_leg
from app.generation.planning import Plan
from app.generation.task import NO_LIMIT, Task
from app.json_types import JsonObject
from logprobs import Entry, Rows, read_listed_rows, read_rows
from parsers import Kind, Outcome

# "length" is the token limit alone, and "repetition" the request's `repetition_detection`. "bad_call" is any
# other end of a choice with a call that can't be run.
FinishReason = Literal["stop", "length", "repetition", "tool_calls", "bad_call"]
# Ten times what a token with markup takes.
_SLOW_STEP_SECONDS = 0.00025


def _entries_in(rows: Rows | None, top: int, listed: list[int] | None) -> list[Entry]:
    if rows is None:
        raise ValueError("The engine sent tokens without the logprobs that were asked for.")
    return read_listed_rows(rows, listed) if listed else read_rows(rows, top)


class Choice:
    """The state of one of a request's `n` outputs. It does no I/O, and knows neither engine nor client."""

    def __init__(self, task: Task, plan: Plan, index: int, run_id: str) -> None:
        self.index = index
        self.prompt = plan.prompt
        # Every token that has been read. Those that the engine wrote past a stop string are not among them.
        self.token_ids = array("i")
        # The logprob of each of those, for a request that asks for ids and logprobs.
        self.token_logprobs = array("d")
        # The places among them that a budget forced. None unless the request asks for ids and has a budget.
        self.forced_positions: list[int] | None = None
        # The entries of the latest `advance`. They may go on past a stop string.
        self.step_entries: list[Entry] | None = None
        self.cached_tokens = 0
        # It may be ahead of `token_ids`.
        self.aux = AuxLog(plan.request.aux, len(plan.request.prompt)) if plan.request.aux else None
        # What the generation's `write_scores` made of the prompt's logprobs.
        self.prompt_scores: Any = None
        self.finish_reason: FinishReason | None = None
        # The stop string that matched, or the stop token if it wasn't EOS.
        self.stop_reason: str | int | None = None
        # Whether the model has ended its turn itself, and no stop of the client's or limit has.
        self.has_ended_turn = False
        self.content_fallback = False
        # Whether the engine closed the reasoning because it looped. It is known once the choice has finished.
        self.reasoning_loop = False
        # Why a finished value doesn't fit its schema: by the call's index, or under None for the answer.
        self.schema_errors: dict[int | None, str] = {}
        # Whether one of those is the answer's or a strict call's, for which the client asked for a guarantee.
        self.fails_strict_schema = False
        # For the reply to a prefill leg.
        self.kv_transfer: JsonObject | None = None
        self.has_tools = task.tools is not None
        # The time of its slow steps, such as those that read a wide schema, until its receiver takes it away.
        self.slow_seconds = 0.0
        self._task = task
        self._plan = plan
        self._builder = DeltaBuilder(task, plan.new_parser(), plan.family, plan.prompt, f"{run_id}-{index}")
        self._top_logprobs = task.sampling.logprobs
        # The engine must write a token even to score a prompt. Nobody asked for that token.
        self._only_scores_prompt = task.max_tokens == 0
        self._step_start = 0
        self._is_for_training = task.asks_for_token_ids
        self._forced: ForcedTokens | None = None
        limit = plan.request.thinking_limit
        if self._is_for_training and limit and (workers_limit := limit.for_workers()):
            self._forced = ForcedTokens(workers_limit, plan.vocabulary)
            self.forced_positions = self._forced.positions
        elif self._is_for_training and task.thinking.budget not in (None, NO_LIMIT):
            self.forced_positions = []  # There is no reasoning for it to close.

    @property
    def new_token_ids(self) -> list[int]:
        """The tokens of the latest `advance`."""
        return self.token_ids[self._step_start :].tolist()

    @property
    def is_cut(self) -> bool:
        """Whether the choice has finished where the model had more to write."""
        return self.finish_reason in ("length", "repetition")

    @property
    def reasoning_tokens(self) -> int:
        return self._builder.parser.reasoning_tokens

    @property
    def cumulative_logprob(self) -> float | None:
        return self._builder.cumulative_logprob

    @property
    def outcomes(self) -> list[Outcome]:
        """The outcomes of the calls that have ended, by index."""
        return self._builder.outcomes

    def schema_error_in(self, block: Block) -> str | None:
        return None if block.kind is Kind.REASONING else self.schema_errors.get(block.call_index)

    def advance(self, tokens: list[int], rows: Rows | None, ending: Ending | None) -> list[Delta]:
        """What one output of the engine adds. If the choice ends with it, `finish_reason` is set."""
        builder = self._builder
        entries = None
        if tokens and self._top_logprobs is not None:
            entries = self.step_entries = _entries_in(
                rows, self._top_logprobs, self._task.sampling.logprob_token_ids
            )
        if len(tokens) == 1 and ending is None:  # The usual step.
            deltas = builder.pass_through(tokens[0], entries[0] if entries else None)
            if deltas is not None:
                self.token_ids.append(tokens[0])
                if self._is_for_training:
                    self._note_for_training(tokens[0], entries[0] if entries else None)
                self._step_start = -1
                return deltas
        self._step_start = len(self.token_ids)
        deltas, started = [], perf_counter()
        if not self._only_scores_prompt:
            self._read(tokens, entries, ending, deltas)
        if builder.stopped:
            self._finish(Ending(truncated=False, kv_transfer=ending.kv_transfer if ending else None), deltas)
        elif ending:
            self.has_ended_turn = not (ending.truncated or self._is_clients_stop(ending))
            self._finish(ending, deltas)
        if self.has_tools and (seconds := perf_counter() - started) > _SLOW_STEP_SECONDS:
            self.slow_seconds += seconds
        return deltas

    def _read(
        self, tokens: list[int], entries: list[Entry] | None, ending: Ending | None, deltas: list[Delta]
    ) -> None:
        builder = self._builder
        hidden_at = len(tokens) - 1 if ending and self._hides_last_token(ending) else None
        for at, token in enumerate(tokens):
            self.token_ids.append(token)
            entry = entries[at] if entries else None
            if self._is_for_training:
                self._note_for_training(token, entry)
            if at == hidden_at:
                builder.read_stop_token(entry, deltas)
            else:
                builder.read(token, entry, deltas)
            if builder.stopped:
                return

    def _note_for_training(self, token: int, entry: Entry | None) -> None:
        if entry is not None:
            self.token_logprobs.append(entry.logprob)
        if self._forced:
            self._forced.read(token)

    def _hides_last_token(self, ending: Ending) -> bool:
        """Whether the last token is a stop token to leave out. Only a client's own can be asked for."""
        if ending.truncated:
            return False
        return not (self._is_clients_stop(ending) and self._task.include_stop)

    def _is_clients_stop(self, ending: Ending) -> bool:
        return ending.stop_token in (self._task.sampling.stop_token_ids or ())

    def _finish(self, ending: Ending, deltas: list[Delta]) -> None:
        builder = self._builder
        if ending.kv_transfer:
            self.kv_transfer = for_next_leg(ending.kv_transfer, self._plan.request)
        truncated = ending.truncated or self._only_scores_prompt
        # The model may have had more to write, so the call must not be repaired as if it had ended there.
        interrupts_call = builder.is_in_call and self._is_clients_stop(ending)
        builder.finish(deltas, truncated=truncated or interrupts_call)
        if builder.stopped:  # Text that was held back until now may have completed a stop string.
            truncated = False
            self.stop_reason = builder.stop_string
        elif not truncated:
            self.stop_reason = ending.stop_token

        if truncated and ending.repeated:
            self.finish_reason, self.stop_reason = "repetition", "repetition_detected"
        elif truncated:
            self.finish_reason = "length"
        elif not all(outcome.is_runnable for outcome in builder.outcomes):
            self.finish_reason = "bad_call"
        elif builder.calls:
            self.finish_reason = "tool_calls"
        else:
            self.finish_reason = "stop"
        # An answer that a stop string ended at once is empty, but it is not missing.
        has_answered = builder.has_content or builder.calls or builder.stop_string
        if self._plan.may_fall_back and not has_answered:
            self._fall_back(deltas)
        self.reasoning_loop = self._had_loop_closed()
        self._record_metrics()

    def _fall_back(self, deltas: list[Delta]) -> None:
        """The content fallback: the last line of the reasoning stands in for a missing answer."""
        last_line = fallback_content("".join(self._builder.reasoning))
        for stop in self._task.stop:  # The client is never sent a stop string that it didn't ask for.
            last_line = last_line.partition(stop)[0]
        if last_line:
            deltas.append(Delta(Kind.CONTENT, last_line))
            self.content_fallback = True

    def _record_metrics(self) -> None:
        for counter, amount in (
            (metrics.REASONING_TOKENS, self.reasoning_tokens),
            (metrics.BUDGET_HITS, self._hit_budget() and not self.reasoning_loop),
            (metrics.REASONING_LOOPS, self.reasoning_loop),
            (metrics.CONTENT_FALLBACKS, self.content_fallback),
        ):
            if amount:
                counter.inc(amount)
        for outcome in self.outcomes:
            metrics.count_call(outcome)

    def _had_loop_closed(self) -> bool:
        """Read from the tokens what the engine did, so that a run which is taken up says the same."""
        limit = self._plan.request.thinking_limit
        if not self.reasoning_tokens or limit is None or (watched := limit.watched) is None:
            return False
        return watched.was_closed(self.token_ids, self._plan.vocabulary)

    def _hit_budget(self) -> bool:
        limit = self._plan.request.thinking_limit
        if limit is None:
            return False
        if limit.budget is not None and self.reasoning_tokens >= limit.budget:
            return True
        opener_tokens = 0 if limit.starts_open else len(limit.opener)
        return limit.close_by is not None and opener_tokens + self.reasoning_tokens >= limit.close_by
