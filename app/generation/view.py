"""What may be read of a generation by the code that encodes or logs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from app.generation.choice import Choice
from app.generation.task import Task
from app.settings import Settings
from logprobs import TokenText


class Usage(Struct, frozen=True):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int


@dataclass(slots=True, kw_only=True)
class GenerationView:
    """Its choices grow as the generation runs. Nothing here can steer or end it."""

    # Can't be guessed. The reply's id and the engine's ids for its sequences are made from it.
    id: str
    request_id: str
    # The name that the client used, or else the model's first.
    model_name: str
    task: Task
    # Each prompt's `task.n` choices, one prompt after another.
    choices: Sequence[Choice]
    # The limit in force on each choice of the first prompt.
    max_tokens: int
    # Fields that are served otherwise than they were asked, with the value that holds.
    adjusted: dict[str, object]
    sampling_defaults: Mapping[str, Any]
    token_text: TokenText
    settings: Settings
    # When the first output of any choice came, by `time.time`.
    first_token_at: float | None = None

    @property
    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        prompt = cached = completion = reasoning = 0
        for choice in self.choices:
            if choice.index % self.task.n == 0:
                prompt += len(choice.prompt.tokens)
                cached += choice.cached_tokens
            completion += len(choice.token_ids)
            reasoning += choice.reasoning_tokens
        return Usage(prompt, cached, completion, reasoning)
