"""What a front-end remembers of a sequence that is in the engine. It moves on to the next start with it."""

from dataclasses import dataclass

from app.engine.request import EngineRequest, Receiver, Snapshot


@dataclass(slots=True)
class Siblings:
    """Shared by the `n` sequences of one request, for the metrics that describe them together."""

    unfinished: int
    max_tokens: int = 0


@dataclass(slots=True, eq=False)
class SequenceState:
    id: str
    request: EngineRequest
    receiver: Receiver
    siblings: Siblings
    # Which engine runs it, under data parallelism.
    engine_index: int
    # Which of the request's `n` it is.
    index: int = 0
    tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    # On the engine's monotonic clock; 0 until it has happened.
    queued_at: float = 0.0
    scheduled_at: float = 0.0
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    # On the front-end's wall clock, from the request's arrival.
    first_token_latency: float = 0.0
    latency: float = 0.0
    finish_reason: int | None = None

    def snapshot(self) -> Snapshot:
        return Snapshot(self.id, self.request, self.index, self.receiver.output())

    @property
    def queue_time(self) -> float:
        return self.scheduled_at - self.queued_at

    @property
    def prefill_time(self) -> float:
        return self.first_token_at - self.scheduled_at

    @property
    def decode_time(self) -> float:
        return self.last_token_at - self.first_token_at

    @property
    def inference_time(self) -> float:
        return self.last_token_at - self.scheduled_at

    @property
    def time_per_token(self) -> float:
        return self.decode_time / max(self.tokens - 1, 1)

    @property
    def computed_tokens(self) -> int:
        """Those of the prompt that were not in the cache."""
        return len(self.request.prompt) - self.cached_tokens
