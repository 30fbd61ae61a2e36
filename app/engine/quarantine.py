"""Refuses a request that has been found to kill the engine, and a sender whose requests keep doing so."""

import hashlib
import math
import time

from app.engine.engine_request import EngineRequest, Sender
from app.errors import ApiError

QUARANTINE_SECONDS = 3600


def request_hash(request: EngineRequest) -> bytes:
    """A hash of what the engine computes with. A request's id, protocol and streaming are left out."""
    rest = (
        # A refusal must not tell one key what another has sent.
        request.sender.cache_owner,
        (request.n, request.max_tokens, request.sampling, request.thinking_limit, request.grammar),
        request.pooling,
        request.lora and request.lora.id,
        # Images of one size have the same tokens.
        [item.hash for item in request.media],
        # A proxy's retry names other blocks, so only the presence of a transfer counts.
        request.kv_transfer is not None,
    )
    return hashlib.sha256(hashlib.sha256(request.prompt).digest() + repr(rest).encode()).digest()


def quarantined(param: str | None = None) -> ApiError:
    """The error for a quarantined request. It is a 400, because SDKs retry every 5xx."""
    message = (
        "This request makes the engine crash or hang, so it is refused for "
        f"{QUARANTINE_SECONDS // 60} minutes. Change its prompt or its parameters."
    )
    return ApiError(message, param=param, code="request_quarantined")


class Quarantine:
    """The requests and the senders that one front-end refuses for now."""

    def __init__(self) -> None:
        # When the request with each hash is let in again.
        self._until: dict[bytes, float] = {}
        # Likewise for senders, and the lengths of the hold-offs whose clocks have yet to start.
        self._held_until: dict[Sender, float] = {}
        self._coming_holds: dict[Sender, float] = {}

    def add(self, culprit: bytes) -> None:
        self._until[culprit] = time.monotonic() + QUARANTINE_SECONDS

    def hold_off(self, sender: Sender, seconds: float) -> None:
        """Refuse `sender` until `seconds` after `start_holds`, since a restart could outlast the hold-off."""
        self._coming_holds[sender] = seconds

    def start_holds(self) -> None:
        """Start the clocks of the new hold-offs, now that the engine serves again."""
        now = time.monotonic()
        self._held_until = {sender: until for sender, until in self._held_until.items() if until > now}
        self._held_until |= {sender: now + seconds for sender, seconds in self._coming_holds.items()}
        self._coming_holds = {}

    def holds(self, request: EngineRequest) -> bool:
        """Whether `request` is quarantined."""
        if not self._until:
            return False
        now = time.monotonic()
        self._until = {key: until for key, until in self._until.items() if until > now}
        return request_hash(request) in self._until

    def refusal_of(self, sender: Sender) -> ApiError | None:
        """The error for a new request of `sender`, if it is held off."""
        if not self._held_until and not self._coming_holds:
            return None
        seconds = self._coming_holds.get(sender) or self._held_until.get(sender, 0) - time.monotonic()
        if seconds <= 0:
            return None
        wait, source = math.ceil(seconds), "with this key" if sender.is_key else "from this address"
        message = (
            f"Requests {source} have repeatedly made the engine crash or hang, so new ones are refused "
            f"for now. Try again in {wait}s."
        )
        return ApiError(message, code="sender_held_off", status=429, retry_after=wait)
