"""Recognises a request that has been found to kill the engine, when it is sent again."""

import hashlib
import time

from app.engine.request import EngineRequest
from app.errors import ApiError

QUARANTINE_SECONDS = 3600


def fingerprint(request: EngineRequest) -> bytes:
    """Covers what the engine computes with. A request's id, key, protocol and streaming are left out."""
    rest = (
        (request.n, request.max_tokens, request.sampling, request.thinking_limit, request.grammar),
        request.pooling,
        request.lora and request.lora.id,
        # Images of one size have the same tokens.
        [item.hash for item in request.media],
        # A proxy's retry names other blocks, so only the presence of a transfer counts.
        request.kv_transfer is not None,
    )
    return hashlib.sha256(hashlib.sha256(request.prompt).digest() + repr(rest).encode()).digest()


def quarantined() -> ApiError:
    """A 400, because SDKs retry every 5xx."""
    message = (
        "This request makes the engine crash or hang, so it is refused for "
        f"{QUARANTINE_SECONDS // 60} minutes. Change its prompt or its parameters."
    )
    return ApiError(message, code="request_quarantined")


class Quarantine:
    def __init__(self) -> None:
        # When the request with each fingerprint is let in again.
        self._until: dict[bytes, float] = {}

    def add(self, culprit: bytes) -> None:
        self._until[culprit] = time.monotonic() + QUARANTINE_SECONDS

    def holds(self, request: EngineRequest) -> bool:
        if not self._until:
            return False
        now = time.monotonic()
        self._until = {key: until for key, until in self._until.items() if until > now}
        return fingerprint(request) in self._until
