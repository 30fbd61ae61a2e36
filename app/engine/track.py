"""What the front-end remembers of a sequence that is in the engine."""

from dataclasses import dataclass

from app.engine.orders import Order, Receiver


@dataclass(slots=True)
class Siblings:
    """Shared by the sequences of one order."""

    unfinished: int
    most_tokens: int = 0


@dataclass(slots=True, eq=False)
class Track:
    id: str
    order: Order
    receiver: Receiver
    siblings: Siblings
    engine: int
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

    @property
    def queue_time(self) -> float:
        return self.scheduled_at - self.queued_at

    @property
    def prefill_time(self) -> float:
        return self.first_token_at - self.scheduled_at

    @property
    def decode_time(self) -> float:
        return self.last_token_at - self.first_token_at
