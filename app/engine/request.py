"""What the rest of the server gives the engine and gets back, in terms that don't change with vLLM."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from app.engine.grammar import Grammar
from app.engine.kv_transfer import KvTransfer
from app.engine.lora import LoraAdapter
from app.engine.pooling import Pooling, Vector
from app.engine.sampling import Sampling
from app.engine.thinking_limit import ThinkingLimit
from app.errors import ApiError
from app.json_types import JsonObject
from app.media.items import PlacedMedia
from logprobs import Rows

# Names a resumed sequence's earlier output in its `extra_args`.
OUTPUT_KEY = "prefrontal_output"


@dataclass(frozen=True, slots=True)
class Sender:
    """Who answers for a request that kills the engine."""

    # A key's digest or, without keys, an address.
    id: bytes | str = ""
    key_name: str = field(default="", compare=False)
    # The key's, which keeps the quarantine apart as it does the caches.
    cache_owner: bytes = field(default=b"", compare=False)

    @property
    def is_key(self) -> bool:
        return isinstance(self.id, bytes)

    def __str__(self) -> str:
        return f"The key {self.key_name!r}" if self.is_key else f"The address {self.id!r}"


@dataclass(slots=True, kw_only=True)
class EngineRequest:
    """`n` sequences from one prompt. It is tied to no start of the engine, so any start can run it."""

    prompt: "array[int]"
    n: int
    max_tokens: int
    sampling: Sampling
    arrival: float
    # The client's `x-request-id`, by which logs, traces and processors know the request. It may repeat.
    request_id: str
    sender: Sender = Sender()
    # In the order of the prompt, each with its tensors.
    media: Sequence[PlacedMedia] = ()
    thinking_limit: ThinkingLimit | None = None
    grammar: Grammar | None = None
    # For a pooling model, which reads nothing of `sampling` but the priority.
    pooling: Pooling | None = None
    cache_salt: str | None = None
    lora: LoraAdapter | None = None
    kv_transfer: KvTransfer | None = None
    # Which of this server's engines is to run it, if a router has chosen.
    data_parallel_rank: int | None = None
    trace_headers: Mapping[str, str] | None = None
    # For the logits processors of a request without a seed. It is drawn once, at the first submission.
    drawn_seed: int | None = None


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A sequence as far as it has come. This is all that an engine needs to go on with it."""

    id: str
    request: EngineRequest
    # Which of the request's `n` it is.
    index: int
    output: list[int]


@dataclass(frozen=True, slots=True)
class Ending:
    """Why the engine ended a sequence: a limit `truncated` it, or else its last token is a stop token."""

    truncated: bool
    # The stop token, unless it is EOS.
    stop_token: int | None = None
    # What the connector says to the server that runs the request's next leg.
    kv_transfer: JsonObject | None = None
    # What a pooling model gives in place of tokens.
    vector: Vector | None = None


class Receiver(Protocol):
    """Takes one sequence's outputs. It is called from the task that reads the engine, and never waits."""

    @property
    def sequence_id(self) -> str:
        """Unique among all front-ends: a repeated id kills the engine."""

    def begin(self, cached_tokens: int, prompt_rows: Rows | None) -> None:
        """The prompt has been prefilled. Called once, before the first `advance`."""

    def advance(self, tokens: list[int], rows: Rows | None, ending: Ending | None) -> None:
        """New tokens, with their logprobs if any were asked for. Nothing follows an `ending`."""

    def fail(self, error: ApiError) -> None:
        """The sequence can't go on. Nothing follows."""

    def output(self) -> list[int]:
        """All the tokens that `advance` has been given."""
