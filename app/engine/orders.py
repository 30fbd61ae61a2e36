"""What the rest of the server gives the engine and gets back, in terms that don't change with vLLM."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from app.engine.grammar import Grammar
from app.engine.logits import ThinkingLimit
from app.errors import Refusal
from logprobs import Rows


@dataclass(slots=True, kw_only=True)
class Sampling:
    """None leaves a value to the model's `generation_config`."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: list[int] | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    # How many alternatives each token gets; None asks for no logprobs at all.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logits_processors: Sequence[Any] = ()
    priority: int = 0


@dataclass(slots=True, kw_only=True)
class Order:
    """`n` sequences from one prompt."""

    prompt: "array[int]"
    n: int
    max_tokens: int
    sampling: Sampling
    arrival: float
    # The id under which logs, traces and processors know the request. The engine has its own.
    request_id: str
    thinking_limit: ThinkingLimit | None = None
    grammar: Grammar | None = None
    cache_salt: str | None = None
    trace_headers: Mapping[str, str] | None = None


@dataclass(frozen=True, slots=True)
class Ending:
    """`truncated` by a limit, or else the last token is a stop token: `stop_token`, unless it is EOS."""

    truncated: bool
    stop_token: int | None = None


class Receiver(Protocol):
    """Takes one sequence's outputs. It is called from the task that reads the engine, and never waits."""

    def begin(self, cached_tokens: int, prompt_rows: Rows | None) -> None: ...

    def advance(self, tokens: list[int], rows: Rows | None, ending: Ending | None) -> None: ...

    def fail(self, refusal: Refusal) -> None: ...
