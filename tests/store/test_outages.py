"""A database that is locked, full, hanging or down fails the requests that need it, and no others."""

import contextlib
import logging
import signal
import time
from unittest import mock

import openai
import psycopg
import pytest
from sqlalchemy import Engine, event

from app.errors import ApiError, StartupError
from app.logs import logger
from app.store.queries import retention
from tests.conftest import local_server
from tests.support.client import wait_until
from tests.support.postgres import PASSWORD
from tests.support.protocols import RESPONSES, fold_response
from tests.support.replay import say, saying
from tests.support.stores import (
    ENDLESS,
    OWNER,
    connect,
    in_event_loop,
    is_postgres,
    keep,
    open_store,
    refusal,
    resumed,
    sql,
    status_of,
    stored,
)

QUICK = say("Yes.")
UNAVAILABLE = (503, "store_unavailable")


@pytest.fixture(scope="module")
def impatient(new_location):
    location = new_location()
    with local_server("--store", location, "--store-timeout", 1) as server:
        server.location = location
        yield server


@pytest.fixture
def log():
    lines, handler, level = [], logging.Handler(), logger.level
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield lines
    logger.removeHandler(handler)
    logger.setLevel(level)


@contextlib.contextmanager
def locked(location):
    with connect(location) as connection:
        if is_postgres(location):
            connection.execute("BEGIN; LOCK prefrontal_size_changes, prefrontal_leases IN EXCLUSIVE MODE")
        else:
            connection.execute("BEGIN IMMEDIATE")
        yield


@contextlib.contextmanager
def locked_in_mid_reply(server):
    """The engine stands still until the lock is held, however long that takes."""
    with contextlib.ExitStack() as stack:
        with mock.patch.object(server.core.stub, "_step"):
            stack.enter_context(locked(server.location))
        yield


@contextlib.contextmanager
def full(location):
    """SQLite is kept from growing. PostgreSQL has no such setting, so a trigger raises its error."""
    if is_postgres(location):
        body = "BEGIN RAISE disk_full; END"
        sql(location, f"CREATE FUNCTION no_space() RETURNS trigger LANGUAGE plpgsql AS '{body}'")
        sql(location, "CREATE TRIGGER no_space BEFORE INSERT ON prefrontal_items EXECUTE FUNCTION no_space()")
        yield
        sql(location, "DROP FUNCTION no_space CASCADE")
        return
    max_pages = 1

    def limit(connection):
        if connection.dialect.name == "sqlite":
            connection.connection.driver_connection.execute(f"PRAGMA max_page_count = {max_pages}")

    event.listen(Engine, "engine_connect", limit)
    yield
    max_pages = 2**30


def create(server, **fields):
    return server.http.post(RESPONSES, json={"input": QUICK} | fields)


def check_others_are_served(server):
    assert server.is_ready()
    assert server.chat(saying("Yes."))["choices"][0]["message"]["content"] == "Yes."
    assert create(server, store=False).status_code == 200


@pytest.mark.sampled(2)
def test_locked(impatient, log):
    earlier, count = create(impatient).json(), "SELECT count(*) FROM prefrontal_responses"
    rows = sql(impatient.location, count)
    with locked(impatient.location):
        reply = create(impatient, stream=True)
        assert refusal(reply) == UNAVAILABLE and reply.headers["retry-after"]
        assert stored(impatient, earlier["id"]) == earlier
        check_others_are_served(impatient)
    assert create(impatient, previous_response_id=earlier["id"]).status_code == 200
    # The refused one was not written late.
    assert sql(impatient.location, count) == [(rows[0][0] + 1,)]
    assert any("Can't write the store" in line for line in log) and "The store can be written again" in log
    assert impatient.metric("prefrontal_store_failures_total", reason="store_unavailable") > 0
    assert impatient.is_idle()


def test_full(impatient):
    earlier = create(impatient).json()
    with full(impatient.location):
        assert refusal(create(impatient, input=QUICK + "=" * 200_000, store=True)) == (507, "store_full")
        assert create(impatient, input=QUICK + "=" * 200_000).json()["store"] is False
        assert stored(impatient, earlier["id"]) == earlier
        check_others_are_served(impatient)
    assert create(impatient, input=QUICK + "=" * 200_000).status_code == 200


@pytest.mark.sampled(2)
def test_a_reply_that_cant_be_committed_is_no_success(impatient):
    with impatient.openai.responses.create(input=say("la ", repeat=400), stream=True) as stream:
        next(stream)
        # PostgreSQL's own timeout may come a moment before ours.
        state = "(locked|unavailable)" if is_postgres(impatient.location) else "locked"
        with locked_in_mid_reply(impatient), pytest.raises(openai.APIError, match=f"store is {state}"):
            assert all(event.type != "response.completed" for event in stream)


@pytest.mark.slow
def test_a_lock_that_outlasts_a_lease(impatient):
    """The stream's commit fails, so it must not end as a success. The background response waits."""
    script = say("la ", repeat=300)
    with impatient.http.stream("POST", RESPONSES, json={"input": script, "stream": True}) as stream:
        background = impatient.openai.responses.create(input=script, background=True)
        with locked_in_mid_reply(impatient):
            text = stream.read().decode()
            time.sleep(2.5)
    names = [line.removeprefix("event: ") for line in text.splitlines() if line.startswith("event: ")]
    assert names[-2:] == ["error", "response.failed"] and "store_unavailable" in text
    assert fold_response(resumed(impatient, background.id))["status"] == "completed"
    response_id = "resp_" + text.partition('"resp_')[2][:32]
    wait_until(lambda: stored(impatient, response_id)["status"] == "failed")


@pytest.mark.parametrize("outage", ["hanging", "down"])
def test_a_server_that_goes_away(impatient, request, log, outage):
    if not is_postgres(impatient.location):
        pytest.skip("SQLite has no server")
    postgres = request.getfixturevalue("postgres")
    earlier = create(impatient).json()
    running = create(impatient, input=ENDLESS, background=True).json()
    with impatient.http.stream("GET", f"{RESPONSES}/{running['id']}?stream=true") as following:
        if outage == "hanging":
            postgres.send_to_all(signal.SIGSTOP)
        else:
            postgres.stop()
        try:
            assert refusal(create(impatient)) == UNAVAILABLE
            assert refusal(impatient.http.get(f"{RESPONSES}/{earlier['id']}")) == UNAVAILABLE
            assert "store_unavailable" in following.read().decode().split("\n\n")[-2]
            check_others_are_served(impatient)
        finally:
            if outage == "hanging":
                postgres.send_to_all(signal.SIGCONT)
            else:
                postgres.start()
    wait_until(lambda: create(impatient, previous_response_id=earlier["id"]).status_code == 200)
    assert stored(impatient, running["id"])["status"] in ("queued", "in_progress")
    impatient.post(f"{RESPONSES}/{running['id']}/cancel")
    numbers = [event["sequence_number"] for event in resumed(impatient, running["id"])]
    assert numbers == list(range(len(numbers)))
    assert log and PASSWORD not in str(log)


@in_event_loop
async def test_a_server_that_is_down_at_start_up_is_used_once_it_is_up(postgres, log):
    location = postgres.new_database()
    postgres.stop()
    try:
        store = open_store(location)
    finally:
        postgres.start()
    assert any("Connection refused" in line for line in log)
    async with store.running():
        assert await status_of(store, await keep(store, "Hi.")) == "completed"
        # Connections that died while they were idle cost no request.
        postgres.stop()
        postgres.start()
        assert await status_of(store, await keep(store, "Hi.")) == "completed"


@in_event_loop
async def test_a_server_that_was_read_only_is_written_again_at_once(postgres):
    location = postgres.new_database()
    name, admin = location.rpartition("/")[2], postgres.url("postgres")
    # The first refuses a read-only session. The second keeps it, as one through a pooler may.
    stores = [open_store(location), open_store(f"{location}?target_session_attrs=any")]
    async with stores[0].running(), stores[1].running():
        sql(admin, f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        sql(admin, f"SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = '{name}'")
        for store in stores:
            with pytest.raises(ApiError, match="unavailable"):
                await keep(store, "Hi.")
        assert await status_of(stores[1], "resp_1") is None
        sql(admin, f"ALTER DATABASE {name} RESET default_transaction_read_only")
        for store in stores:
            assert await status_of(store, await keep(store, "Hi.")) == "completed"


@pytest.mark.parametrize(
    "error",
    [
        psycopg.OperationalError("connection failed: FATAL:  no such database: typo"),
        psycopg.errors.ProtocolViolation('database "typo" does not exist'),
        psycopg.errors.InvalidCatalogName("unbekannte Datenbank"),
    ],
    ids=["unlisted", "wildcard", "translated"],
)
def test_a_missing_database_behind_a_pooler_stops_start_up(error):
    with mock.patch("psycopg.connect", side_effect=error), pytest.raises(StartupError, match="can't use"):
        open_store("postgresql://127.0.0.1/typo")


@in_event_loop
async def test_expiry_goes_by_the_databases_clock(postgres):
    location = postgres.new_database()
    store = open_store(location, conversation_retention_days=30)
    async with store.running():
        earlier = await keep(store, "Alder.")
        with mock.patch("time.time", return_value=time.time() + 10**8):
            later = await keep(store, "Birch.")
            await store.create_conversation(OWNER, {}, [])
            await store._database.write(retention.remove_old)
            assert [await status_of(store, each) for each in (earlier, later)] == ["completed"] * 2
    for table in ("responses", "conversations"):
        assert sql(location, f"SELECT max(written_at) FROM prefrontal_{table}")[0][0] <= time.time()
