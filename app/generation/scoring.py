"""Prompt logprobs. There can be very many, so they are written in a thread while the choices wait."""

import asyncio
from typing import TYPE_CHECKING, Any

from app.engine.orders import Ending, Receiver
from app.errors import Refusal, internal_error
from app.generation.choice import Choice
from app.logs import log_failure
from logprobs import Rows, read_prompt_rows

if TYPE_CHECKING:
    from app.generation.generation import Generation

_Output = tuple[Choice, list[int], Rows | None, Ending | None]


def wait_for_scores(generation: "Generation", choices: list[Choice]) -> list[Receiver]:
    """Receivers for the choices of one prompt, which deliver nothing until `prompt_scores` is set."""
    scoring = _Scoring(generation, choices)
    return [_Waiting(scoring, choice) for choice in choices]


class _Scoring:
    def __init__(self, generation: "Generation", choices: list[Choice]) -> None:
        self._generation = generation
        self._choices = choices
        self._held: list[_Output] | None = []

    def start(self, rows: Rows | None) -> None:
        asyncio.get_running_loop().run_in_executor(None, self._write, rows).add_done_callback(self._release)

    def advance(self, output: _Output) -> None:
        choice, tokens, rows, ending = output
        if self._held is not None:
            self._held.append(output)
        elif choice.finish_reason is None and not self._generation.closed:
            choice.advance(tokens, rows, ending)

    def _write(self, rows: Rows | None) -> Any:
        task, prompt = self._generation.task, self._choices[0].plan.prompt
        entries = read_prompt_rows(rows, task.sampling.prompt_logprobs or 0)
        if len(entries) != len(prompt.tokens):
            raise Refusal("This engine can't score prompts.", param="prompt_logprobs")
        assert task.write_scores
        return task.write_scores(self._generation.model.speller, prompt.ids, entries, prompt.text)

    def _release(self, scores: asyncio.Future[Any]) -> None:
        held, self._held = self._held or [], None
        try:
            for choice in self._choices:
                choice.prompt_scores = scores.result()
            for output in held:
                self.advance(output)
        except Refusal as refusal:
            self._generation.fail(refusal)
        except Exception as error:
            log_failure("scoring a prompt", error)
            self._generation.fail(internal_error())


class _Waiting:
    def __init__(self, scoring: _Scoring, choice: Choice) -> None:
        self._scoring = scoring
        self._choice = choice

    def begin(self, cached_tokens: int, prompt_rows: Rows | None) -> None:
        self._choice.begin(cached_tokens, None)
        if self._choice.leads:
            self._scoring.start(prompt_rows)

    def advance(self, tokens: list[int], rows: Rows | None, ending: Ending | None) -> None:
        self._scoring.advance((self._choice, tokens, rows, ending))

    def fail(self, refusal: Refusal) -> None:
        self._choice.fail(refusal)
