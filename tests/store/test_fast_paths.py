"""What makes a stored turn cheap changes nothing that is stored or loaded."""

import pytest

from app.cache import SharedCache
from app.errors import ApiError
from app.store.database.sql_backend import Prepared
from app.store.records import ContextQuery
from tests.support.plain_paths import run_through_sqlalchemy
from tests.support.protocols import RESPONSES
from tests.support.stores import (
    OWNER,
    SHORT,
    context_after,
    counted_bytes,
    fetch,
    in_event_loop,
    keep,
    open_store,
    sql,
    true_bytes,
    user_item,
)


def test_a_resent_history_is_shared_by_replicas_and_written_again_once_it_is_gone(server, other):
    history = [{"role": "user", "content": f"Lamp {number}."} for number in range(40)]

    def turn(replica, count):
        items = [*history[:count], {"role": "user", "content": SHORT}]
        path = f"{RESPONSES}/{replica.post(RESPONSES, input=items)['id']}"
        listed = fetch(replica, f"{path}/input_items", order="asc", limit=100)["data"]
        assert [each["content"][0]["text"] for each in listed] == [each["content"] for each in items]
        return path, {each["id"] for each in listed}

    (first, first_ids), (second, second_ids) = turn(server, 36), turn(other, 40)
    assert len(first_ids & second_ids) == 36
    assert [other.http.delete(path).status_code for path in (first, second)] == [200, 200]
    assert not turn(server, 40)[1] & second_ids


@in_event_loop
async def test_prepared_statements_do_what_sqlalchemy_would(new_location, monkeypatch):
    monkeypatch.setattr("tests.support.stores.secret_id", lambda prefix: f"{prefix}_{next(numbers)}")
    texts, written = [f"é {number}" for number in range(40)], []
    # Each is new, the same, longer, or a branch from near its end or far from it.
    histories = [texts[:3], texts[:3], texts[:30], texts[:32], [*texts[:30], "A."], [*texts[:5], *"B" * 30]]
    for run in (Prepared.run, run_through_sqlalchemy):
        monkeypatch.setattr(Prepared, "run", run)
        location, numbers = new_location(), iter(range(100))
        store = open_store(location, store_timeout=60)
        async with store.running():
            for history in histories:
                last = await keep(store, *history, instructions="Mind the lamps. " * 99)
            last = await keep(store, "Last.", previous=last)
            loaded = [item.json for item in (await context_after(store, last)).earlier]
        assert counted_bytes(location) == true_bytes(location)
        tables = {
            "items": "digest, parent, document",
            "documents": "*",
            "responses": "id, status, background, last_item, output_count, size, settings, outcome",
            "long_settings": "*",
            "leases": "*",
        }
        rows = {name: set(sql(location, f"SELECT {tables[name]} FROM prefrontal_{name}")) for name in tables}
        written.append(rows | {"loaded": loaded})
    assert written[0] == written[1]
    assert all(text.startswith(("{", '"')) for _, _, text in written[0]["documents"])
    inputs, outputs = 32 + 1 + 30 + 1, 7
    assert len(written[0]["items"]) == inputs + outputs


@in_event_loop
async def test_a_chain_recalls_what_a_replica_without_a_cache_does(location, monkeypatch):
    store = open_store(location, store_timeout=60)
    plain = open_store(location, store_timeout=60)
    monkeypatch.setattr(plain._recent, "_cache", SharedCache(max_share=0))

    async def loaded(response_id):
        found = await context_after(store, response_id)
        assert found == await context_after(plain, response_id)
        return found.earlier

    async with store.running(), plain.running():
        first = await keep(plain, *map(str, range(20)))
        start = (await loaded(first))[0]
        second = await keep(plain, "Alder.", previous=first)
        assert (await loaded(second))[0].decoded is start.decoded
        branch = await keep(plain, "Birch.", previous=first)
        long = await keep(plain, *"C" * 30, previous=second)
        assert [len(await loaded(each)) for each in (branch, long, long)] == [23, 54, 54]

        for owner, max_items, max_bytes, status in (
            (OWNER, 53, 10**6, 413),
            (OWNER, 99, 999, 413),
            ("another", 99, 10**6, 404),
        ):
            with pytest.raises(ApiError) as caught:
                await store.load_context(owner, ContextQuery(max_items, max_bytes, previous_response_id=long))
            assert caught.value.status == status
        await plain.delete_response(OWNER, long)
        with pytest.raises(ApiError, match="No response"):
            await context_after(store, long)


@in_event_loop
async def test_a_history_that_is_stored_anew_is_loaded_with_its_new_ids(location, monkeypatch):
    monkeypatch.setattr("tests.support.stores.secret_id", lambda prefix: f"{prefix}_same")
    store, found = open_store(location, store_timeout=60), []
    async with store.running():
        for _ in range(2):
            response_id = await keep(store, "Alder.")
            found.append(await context_after(store, response_id))
            await store.delete_response(OWNER, response_id)
    before, after = found
    assert before.last_item == after.last_item
    assert before.earlier[0].id != after.earlier[0].id and after.earlier[0].json == user_item("Alder.").json
