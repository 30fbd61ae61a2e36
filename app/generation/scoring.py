"""Prompt logprobs.

They come with the first output of a prompt's first sequence, and there can be very many, so they are
written in a thread. A reply gives them before any token, so the outputs of all the prompt's sequences are
held until that thread is done.
"""

import asyncio
import contextvars
from collections.abc import Callable, Sequence
from functools import partial

from app.engine.engine_request import Ending, Receiver
from app.errors import ApiError, internal_error
from app.generation.choice import Choice
from app.generation.task import Task
from app.logs import log_failure
from app.work import in_thread
from logprobs import Rows, TokenText, read_prompt_rows


def score_prompt(task: Task, token_text: TokenText, choices: Sequence[Choice], rows: Rows | None) -> None:
    """Set `prompt_scores` on the choices of one prompt."""
    assert task.write_scores
    prompt = choices[0].prompt
    entries = read_prompt_rows(rows, task.sampling.prompt_logprobs or 0)
    if len(entries) != len(prompt.tokens):
        raise ApiError("This engine can't score prompts.", param="prompt_logprobs")
    scores = task.write_scores(token_text, prompt.ids, entries, prompt.text)
    for choice in choices:
        choice.prompt_scores = scores


def hold_until_scored(receivers: Sequence[Receiver], score: Callable[[Rows | None], None]) -> list[Receiver]:
    """Receivers that pass nothing on to these until `score` has run on the prompt's rows."""
    gate = _Gate(receivers[0], score)
    return [_HeldReceiver(gate, receiver) for receiver in receivers]


class _Gate:
    def __init__(self, first: Receiver, score: Callable[[Rows | None], None]) -> None:
        self.first = first
        self._score = score
        # The request's, so that the thread is its sender's. The task that reads the engine has none.
        self._context = contextvars.copy_context()
        self.is_open = False
        self._held: list[Callable[[], None]] = []

    def start_scoring(self, rows: Rows | None) -> None:
        self._scoring = asyncio.create_task(in_thread(self._score, rows), context=self._context)
        self._scoring.add_done_callback(self._open)

    def pass_on(self, delivery: Callable[[], None]) -> None:
        if self.is_open:
            delivery()
        else:
            self._held.append(delivery)

    def _open(self, scoring: asyncio.Future[None]) -> None:
        self.is_open = True
        held, self._held = self._held, []
        try:
            scoring.result()
            for delivery in held:
                delivery()
        except ApiError as error:
            self.first.fail(error)
        except Exception as error:
            log_failure("scoring a prompt", error)
            self.first.fail(internal_error())


class _HeldReceiver:
    def __init__(self, gate: _Gate, receiver: Receiver) -> None:
        self.sequence_id = receiver.sequence_id
        self._gate = gate
        self._receiver = receiver
        self._held_tokens: list[int] = []

    def begin(self, cached_tokens: int, prompt_rows: Rows | None) -> None:
        self._receiver.begin(cached_tokens, None)
        if self._receiver is self._gate.first:
            self._gate.start_scoring(prompt_rows)

    def advance(self, tokens: list[int], rows: Rows | None, ending: Ending | None) -> None:
        if not self._gate.is_open:
            self._held_tokens += tokens
        self._gate.pass_on(partial(self._receiver.advance, tokens, rows, ending))

    def fail(self, error: ApiError) -> None:
        self._receiver.fail(error)

    def output(self) -> list[int]:
        return self._receiver.output() if self._gate.is_open else self._held_tokens.copy()
