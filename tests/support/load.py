"""Many streams at once on loopback, each checked against what the model wrote for it."""

import asyncio
import json
import random
from collections import Counter

from tests.support.replay import saying


def sentence(number):
    return f"Stream {number} saw the tide turn, señor 🦜. "


async def _stream(port, number, repeat, leave_after):
    """How one stream ended: exact, left, refused, failed (with an error event), or wrong."""
    body = json.dumps({"messages": saying(sentence(number), repeat=repeat), "stream": True}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = b"POST /v1/chat/completions HTTP/1.1\r\nconnection: close\r\ncontent-length: %d\r\n\r\n" % len(
        body
    )
    writer.write(head + body)
    try:
        if leave_after is not None:
            await reader.readexactly(leave_after)
            return "left"
        raw = await reader.read()
    except asyncio.IncompleteReadError as ended:  # Merged tokens make a stream shorter.
        raw = ended.partial
    finally:
        writer.transport.abort()
    if raw.startswith(b"HTTP/1.1 503") and b"retry-after" in raw:
        return "refused"
    events = [json.loads(line[6:]) for line in raw.split(b"\n") if line.startswith(b"data: {")]
    parts = [event["choices"][0] for event in events if "choices" in event]
    text = "".join(part["delta"].get("content", "") for part in parts)
    endings, written = (
        [part["finish_reason"] for part in parts if part["finish_reason"]],
        sentence(number) * repeat,
    )
    if events and "error" in events[-1]:
        return "failed" if written.startswith(text) and not endings else "wrong"
    return "exact" if (text, endings) == (written, ["stop"]) else "wrong"


def run_streams(port, count, repeat, leaving=0.0, seconds=120):
    """Counts how the streams ended. A stream that hangs raises a TimeoutError."""
    chance = random.Random(7)

    async def run():
        leaves = [
            chance.randrange(2000 * repeat) if chance.random() < leaving else None for _ in range(count)
        ]
        async with asyncio.timeout(seconds):
            return await asyncio.gather(*(_stream(port, at, repeat, leaves[at]) for at in range(count)))

    return Counter(asyncio.run(run()))
