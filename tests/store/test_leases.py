"""Which unfinished responses are taken for orphans. tests/system/test_store.py kills a real server."""

import asyncio
import json

import pytest

from app.api.replies.large_json import encode
from app.errors import ApiError
from app.store.records import Cursor, ResponseInput, StoredContext
from tests.support.stores import OWNER, eventually, in_event_loop, open_store, response_object, status_of

ITEM = {"id": "rs_1", "type": "reasoning", "summary": []}


def logged(*events):
    return [encode(event | {"sequence_number": at}) for at, event in enumerate(events)]


async def begun(store, **fields):
    recording, response = (
        store.recording(OWNER, ResponseInput(StoredContext(), [], None)),
        response_object(**fields),
    )
    created = {"type": "response.created", "response": response}
    done = {"type": "response.output_item.done", "item": ITEM}
    await recording.begin(response, logged(created, done) if response["background"] else b"")
    return recording, response


@pytest.mark.sampled(2)
@in_event_loop
async def test_a_new_replica_fails_the_responses_of_a_dead_one_and_no_others(location):
    dead, living, new = (open_store(location) for _ in range(3))
    async with living.running():
        alive, _ = await begun(living)
        # Nothing renews the leases of a store that isn't running.
        foreground, response = await begun(dead)
        background, _ = await begun(dead, background=True)
        async with new.running():

            async def have_failed():
                return [await status_of(new, each.id) for each in (foreground, background)] == ["failed"] * 2

            await eventually(have_failed)
            await asyncio.sleep(0.5)
            assert await status_of(new, alive.id) == "in_progress"
            (progress,) = [page async for page in new.events(Cursor(background.id, 1))]

    error, failed = map(json.loads, progress.text.splitlines())
    assert progress.ended and (error["sequence_number"], failed["sequence_number"]) == (2, 3)
    assert (error["type"], failed["type"], failed["response"]["output"]) == (
        "error",
        "response.failed",
        [ITEM],
    )
    # If it was only frozen, its client must not hear of a success that the store denies.
    async with dead.running():
        with pytest.raises(ApiError, match="given up"):
            await foreground.finish(response | {"status": "completed"})
