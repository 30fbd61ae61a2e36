"""OpenAI's `x-ratelimit-*` headers, on every response to a key that has limits a minute."""

import math

from starlette.types import Message, Send

from app.generation.rates import Rates
from app.keys import Key

RATE_HEADERS = [
    f"x-ratelimit-{what}-{unit}"
    for unit in ("requests", "tokens")
    for what in ("limit", "remaining", "reset")
]


def with_rate_headers(send: Send, rates: Rates, key: Key) -> Send:
    """The figures are those of the moment at which the status is sent."""

    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message.get("headers", ()), *_headers(rates, key)]
        await send(message)

    return send_with_headers


def _headers(rates: Rates, key: Key) -> list[tuple[bytes, bytes]]:
    headers = []
    for unit, buckets in ((b"requests", rates.requests), (b"tokens", rates.tokens)):
        if allowance := buckets.allowance(key.index):
            headers += [
                (b"x-ratelimit-limit-" + unit, b"%d" % allowance.limit),
                (b"x-ratelimit-remaining-" + unit, b"%d" % allowance.remaining),
                (b"x-ratelimit-reset-" + unit, duration(allowance.seconds_until_full).encode()),
            ]
    return headers


def duration(seconds: float) -> str:
    """As OpenAI writes it: `20ms`, `1.5s`, `6m0s`."""
    milliseconds = math.ceil(seconds * 1000)
    if 0 < milliseconds < 1000:
        return f"{milliseconds}ms"
    minutes, rest = divmod(milliseconds, 60_000)
    return f"{minutes}m{rest / 1000:g}s" if minutes else f"{rest / 1000:g}s"
