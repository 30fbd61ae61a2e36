"""How much the store takes, and how it lets go: expiry, the size limit, and removals beside writes."""

import asyncio
import random

import pytest
from sqlalchemy import Engine, event

from app.errors import ApiError
from app.store.database.sql_backend import Prepared
from app.store.queries import retention
from app.store.records import ContextQuery, Paging
from tests.support.plain_paths import run_through_sqlalchemy
from tests.support.stores import (
    OWNER,
    context_after,
    counted_bytes,
    eventually,
    in_event_loop,
    keep,
    open_store,
    sql,
    status_of,
    true_bytes,
    user_item,
)

DAY = 86400


def age(location, table, entry_id, days):
    sql(
        location,
        f"UPDATE prefrontal_{table} SET written_at = written_at - {days * DAY} WHERE id = '{entry_id}'",
    )


@pytest.mark.parametrize("way", ["chained", "resent"])
@in_event_loop
async def test_each_turn_of_a_history_takes_the_same_space(location, way):
    store, sizes, last = open_store(location), [], None
    long = {"instructions": "Mind the lamps. " * 5000, "tools": [{"description": "Dims. " * 9000}]}
    texts = [f"{number:02} " * 300 for number in range(8)]
    async with store.running():
        for turn, text in enumerate(texts):
            if way == "chained":
                last = await keep(store, text, previous=last, **long)
            else:
                await keep(store, *texts[: turn + 1], **long)
            sizes.append(counted_bytes(location))
    assert sizes[2] - sizes[1] == sizes[-1] - sizes[-2] < 4000
    assert sizes[-1] == true_bytes(location)


@in_event_loop
async def test_a_deep_history_is_read_and_removed_in_a_few_statements(location, monkeypatch):
    store, statements = open_store(location, store_timeout=60), []

    def count(connection, cursor, statement, *_):
        if connection.engine is store._database._backend.engine:
            statements.append(statement)

    texts = list(map(str, range(1200)))
    first = await keep(store, *texts)
    last = await keep(store, "Last.", previous=first)
    monkeypatch.setattr(Prepared, "run", run_through_sqlalchemy)
    event.listen(Engine, "before_cursor_execute", count)
    try:
        earlier = (await context_after(store, last)).earlier
        await store.delete_response(OWNER, first)
        await store.delete_response(OWNER, last)
    finally:
        event.remove(Engine, "before_cursor_execute", count)
    assert [item.json for item in earlier[:1200]] == [user_item(text).json for text in texts]
    assert len(earlier) == 1203 and len(statements) < 40
    assert true_bytes(location) == counted_bytes(location) == 0
    async with store.running():
        pass


@in_event_loop
async def test_what_is_loaded_has_limits(location):
    store = open_store(location)
    async with store.running():
        response_id = await keep(store, *["x" * 1000] * 5)
        for max_items, max_bytes in ((5, 10**6), (100, 5000)):
            with pytest.raises(ApiError) as caught:
                await store.load_context(
                    OWNER, ContextQuery(max_items, max_bytes, previous_response_id=response_id)
                )
            assert (caught.value.status, caught.value.param) == (413, "previous_response_id")
        for max_bytes, count in ((2500, 2), (1, 1)):
            page = await store.input_items(OWNER, response_id, Paging(None, 20, "asc", max_bytes))
            assert (len(page.items), page.has_more) == (count, True)


@in_event_loop
async def test_entries_expire_and_a_chain_keeps_what_it_needs(location):
    store = open_store(location, conversation_retention_days=30)
    old = await keep(store, "Alder.")
    young = await keep(store, "Birch.", previous=old)
    unused, used = [(await store.create_conversation(OWNER, {}, [user_item("Hi.")])).id for _ in range(2)]
    age(location, "responses", old, 30.1)
    age(location, "responses", young, 29.9)
    age(location, "conversations", unused, 30.1)
    age(location, "conversations", used, 20)
    await store.add_items(OWNER, used, [user_item("More.")])
    age(location, "conversations", used, 20)

    # They are gone for clients at once, before any maintenance has run.
    assert [await status_of(store, each) for each in (old, young)] == [None, "completed"]
    with pytest.raises(ApiError, match="No conversation"):
        await store.add_items(OWNER, unused, [])

    async def are_left(*ids):
        query = "SELECT id FROM prefrontal_responses UNION SELECT id FROM prefrontal_conversations"
        return {row[0] for row in sql(location, query)} == set(ids)

    async with store.running():
        await eventually(lambda: are_left(young, used))
        assert len((await context_after(store, young)).earlier) == 4
        age(location, "responses", young, 1)
        age(location, "conversations", used, 11)
        await eventually(are_left)
    assert true_bytes(location) == counted_bytes(location) == 0


@in_event_loop
async def test_with_eviction_the_oldest_entries_make_room(location, monkeypatch):
    monkeypatch.setattr(retention, "_REMOVING_SECONDS", 60)
    store, ids = open_store(location, max_store_bytes=50_000, store_eviction=True), []
    for number in range(10):
        ids.append(await keep(store, str(number) * 10_000))
        assert true_bytes(location) < 51_000
    kept = [bool(await status_of(store, each)) for each in ids]
    assert kept == [False] * 6 + [True] * 4

    # What can never fit takes nothing with it: neither a large request, nor the turn of too long a chain.
    for text, previous in (("x" * 60_000, None), ("x" * 45_000, ids[-1])):
        with pytest.raises(ApiError, match="--max-store-bytes") as caught:
            await keep(store, text, previous=previous)
        assert caught.value.status == 507
    async with store.running():
        assert [bool(await status_of(store, each)) for each in ids] == kept

    async def has_shrunk():
        return true_bytes(location) < 15_000

    smaller = open_store(location, max_store_bytes=15_000, store_eviction=True)
    async with smaller.running():
        await eventually(has_shrunk)
        assert await status_of(smaller, ids[-1]) == "completed"


@pytest.mark.slow
@in_event_loop
async def test_replicas_that_share_and_remove_the_same_rows_leave_nothing_behind(location):
    stores, chance = [open_store(location, store_timeout=60) for _ in range(2)], random.Random(0)

    async def churn(store):
        for _ in range(20):
            texts = chance.choices(["Alder.", "Birch."], k=2)
            conversation = await store.create_conversation(OWNER, {}, list(map(user_item, texts)))
            response_id = await keep(store, *texts, instructions="Name trees. " * 99)
            assert len((await context_after(store, response_id)).earlier) == 3
            await store.delete_conversation(OWNER, conversation.id)
            await store.delete_response(OWNER, response_id)

    async with stores[0].running(), stores[1].running():
        await asyncio.gather(*map(churn, stores * 3))
    assert true_bytes(location) == counted_bytes(location) == 0
