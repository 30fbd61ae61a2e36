"""A full store loses nothing, and no key can fill it for another."""

import asyncio

import pytest

from app.keys import Key
from app.settings import Settings
from app.store.queries import retention
from app.store.quotas import StoreFull, StoreLimits
from app.store.records import ResponseInput, StoredContext
from tests.conftest import local_server
from tests.support.client import wait_until
from tests.support.protocols import RESPONSES, fold_response, named_events
from tests.support.replay import say
from tests.support.stores import (
    CONVERSATIONS,
    OWNER,
    SHORT,
    counted_bytes,
    fetch,
    in_event_loop,
    keep,
    open_store,
    refusal,
    response_object,
    sql,
    status_of,
    stored,
    true_bytes,
    user_item,
)

FULL = (507, "store_full")


def keys(count):
    return {b"%d" % number: Key(digest=b"%d" % number) for number in range(count)}


ADA, BOB, CY = (key.owner for key in keys(3).values())


async def kept(store, owner, ids):
    return [bool(await status_of(store, each, owner)) for each in ids]


@pytest.mark.parametrize(
    ("count", "settings", "share"),
    [
        (0, {}, 1600),
        (1, {}, 1600),
        (1, {"api_key_file": "keys"}, 1500),
        (2, {}, 800),
        (5, {}, 320),
        (1000, {}, 100),
        (2, {"max_store_bytes_per_key": 7}, 7),
    ],
)
def test_a_keys_share(count, settings, share):
    assert StoreLimits(Settings(max_store_bytes=1600, **settings), lambda: keys(count)).share == share


@in_event_loop
async def test_a_key_fills_only_its_share_and_loses_nothing_when_that_shrinks(location):
    now = [keys(2)]
    store = open_store(location, lambda: now[0], max_store_bytes=100_000)
    async with store.running():
        ids = [await keep(store, str(number) * 10_000, owner=ADA) for number in range(4)]
        with pytest.raises(StoreFull, match=r"50000 bytes \(--max-store-bytes-per-key"):
            await keep(store, "x" * 10_000, owner=ADA)
        await keep(store, "x" * 20_000, owner=BOB)
        now[0] = keys(4)
        with pytest.raises(StoreFull, match="25000 bytes"):
            await keep(store, "Hi.", owner=ADA)
        await store._database.write(retention.remove_old)
        assert all(await kept(store, ADA, ids))
        for each in ids[:3]:
            await store.delete_response(ADA, each)
        await keep(store, "Hi.", owner=ADA)
    assert counted_bytes(location) == true_bytes(location)


@in_event_loop
async def test_the_limit_holds_for_replicas_that_write_at_once(location):
    stores = [open_store(location, max_store_bytes=100_000, store_timeout=60) for _ in range(3)]
    async with stores[0].running(), stores[1].running(), stores[2].running():
        writes = [
            store.create_conversation(OWNER, {}, [user_item(f"{number:02}" * 15_000)])
            for number, store in enumerate(stores * 6)
        ]
        results = await asyncio.gather(*writes, return_exceptions=True)
    assert sum(isinstance(result, StoreFull) for result in results) == 15
    assert 90_000 < counted_bytes(location) == true_bytes(location) <= 100_000


@in_event_loop
async def test_eviction_takes_a_keys_own_entries_or_those_above_a_share(location):
    now = [keys(2)]
    store = open_store(location, lambda: now[0], max_store_bytes=100_000, store_eviction=True)
    async with store.running():
        adas = [await keep(store, str(number) * 10_000, owner=ADA) for number in range(2)]
        bobs = [await keep(store, str(number) * 10_000, owner=BOB) for number in range(7)]
        assert await kept(store, BOB, bobs) == [False] * 3 + [True] * 4
        now[0] = keys(3)
        await keep(store, "x" * 30_000, owner=CY)
        assert await kept(store, BOB, bobs) == [False] * 4 + [True] * 3
        assert all(await kept(store, ADA, adas))


@in_event_loop
async def test_a_reply_that_has_begun_is_kept_whatever_its_size(location):
    store, response = open_store(location, max_store_bytes=5000), response_object()
    async with store.running():
        recording = store.recording(OWNER, ResponseInput(StoredContext(), [user_item("Hi.")], None))
        await recording.begin(response)
        answer = {"id": "msg_1", "content": "x" * 100_000}
        await recording.finish(response | {"status": "completed", "output": [answer]})
        assert await status_of(store, response["id"]) == "completed"
        await store.delete_response(OWNER, response["id"])
    assert counted_bytes(location) == 0


@in_event_loop
async def test_a_conversation_doesnt_expire_by_default(location):
    store = open_store(location)
    async with store.running():
        conversation = await store.create_conversation(OWNER, {}, [user_item("Hi.")])
        sql(location, "UPDATE prefrontal_conversations SET written_at = 1")
        await store._database.write(retention.remove_old)
        assert await store.conversation(OWNER, conversation.id) == conversation


@pytest.fixture(scope="module")
def small(new_location, tmp_path_factory):
    """Each of its three keys has 20,000 bytes."""
    key_file = tmp_path_factory.mktemp("keys") / "keys"
    key_file.write_text("A\nB\nC requests_per_minute=2\n")
    flags = ["--store", new_location(), "--max-store-bytes", 60_000, "--api-key-file", key_file]
    with local_server(*flags, key="A") as server:
        yield server


def test_what_a_full_share_does_to_each_request(small):
    def post(path, key="A", **body):
        return small.http.post(path, json=body, headers={"authorization": f"Bearer {key}"})

    conversation = small.post(CONVERSATIONS)["id"]
    talk = f"{CONVERSATIONS}/{conversation}"
    first = small.post(RESPONSES, input=say("Hm.</think>" + "lantern " * 2500, step=2500))
    assert stored(small, first["id"]) == first
    wait_until(lambda: small.metric("prefrontal_store_key_usage_ratio") > 1)
    wait_until(lambda: 0.33 < small.metric("prefrontal_store_usage_ratio") < 0.5)
    refused = small.metric("prefrontal_store_failures_total", reason="store_full")

    for path, body in [
        (RESPONSES, {"input": SHORT, "store": True}),
        (RESPONSES, {"input": SHORT, "background": True}),
        (RESPONSES, {"input": SHORT, "conversation": conversation}),
        (RESPONSES, {"input": SHORT, "conversation": conversation, "store": False}),
        (CONVERSATIONS, {}),
        (talk, {"metadata": {"room": "hall"}}),
        (f"{talk}/items", {"items": [{"role": "user", "content": "Hi."}]}),
    ]:
        assert refusal(post(path, **body)) == FULL, body
    assert small.metric("prefrontal_store_failures_total", reason="store_full") > refused

    reply = post(RESPONSES, input=SHORT, store=None, previous_response_id=first["id"])
    assert (reply.json()["store"], reply.headers["x-request-adjusted"]) == (False, "store=false")
    assert reply.json()["usage"]["input_tokens"] > 2500
    assert small.http.get(f"{RESPONSES}/{reply.json()['id']}").status_code == 404
    events = named_events(small, RESPONSES, input=SHORT)
    assert events[0]["response"]["store"] is fold_response(events)["store"] is False

    assert post(RESPONSES, "B", input=SHORT).json()["store"] is True
    assert stored(small, first["id"]) == first and fetch(small, f"{talk}/items")["data"] == []
    small.openai.responses.delete(first["id"])
    assert small.post(RESPONSES, input=SHORT)["store"] is True
    assert small.is_idle()


def test_writes_count_as_requests_and_evict_nothing(small):
    conversation = small.post(CONVERSATIONS)["id"]
    statuses = []
    for letter in "abc":
        body = {"items": [{"role": "user", "content": letter * 15_000}]}
        reply = small.http.post(CONVERSATIONS, json=body, headers={"authorization": "Bearer C"})
        statuses.append(reply.status_code)
    assert statuses == [200, 507, 429]
    assert fetch(small, f"{CONVERSATIONS}/{conversation}")["id"] == conversation


def test_background_responses_that_run_far_past_a_share_end_with_what_they_have(tmp_path, monkeypatch):
    monkeypatch.setattr("app.store.maintenance._MIN_OVERRUN_BYTES", 0)
    monkeypatch.setattr("app.store.maintenance.ROUND_SECONDS", 0.02)
    with local_server("--store", tmp_path / "store.db", "--max-store-bytes", 20_000) as server:
        begun = server.post(RESPONSES, input=say(" on", repeat=30_000), background=True)
        path = f"{RESPONSES}/{begun['id']}"
        wait_until(lambda: server.http.get(path).json()["status"] not in ("queued", "in_progress"))
        ended = server.http.get(path).json()
    assert ended["status"] == "failed" and "The store is full" in ended["error"]["message"]
    assert " on on" in ended["output"][0]["content"][0]["text"]
