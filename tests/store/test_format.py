"""Migrations, and the promise that every later release opens what an earlier one wrote.

The files in `samples` never change. A new format gets a new pair beside them.
"""

import json
import multiprocessing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from app.errors import ApiError, StartupError
from app.store.database.location import backend_for
from app.store.database.versions import known_versions
from app.store.tables import VERSION_TABLE, schema
from tests.conftest import local_server
from tests.support.client import KEYS
from tests.support.protocols import RESPONSES, events_of
from tests.support.stores import (
    OWNER,
    SHORT,
    connect,
    counted_bytes,
    eventually,
    in_event_loop,
    is_postgres,
    keep,
    open_store,
    prompts_of,
    sql,
    true_bytes,
)

SAMPLES = Path(__file__).with_name("samples")


def differences_from_the_tables(location):
    engine = backend_for(location, 5).engine
    with engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        differences = compare_metadata(context, schema)
    engine.dispose()
    return differences


def test_the_sample_of_version_1_opens_whole(location):
    script = (SAMPLES / "v1.sql").read_text()
    with connect(location) as connection:
        if is_postgres(location):
            script = script.replace("id INTEGER NOT NULL", "id BIGSERIAL NOT NULL")
            connection.execute(script.replace(" DOUBLE ", " DOUBLE PRECISION "))
        else:
            connection.executescript(script)
    flags = ["--store", location, "--store-retention-days", 36500, "--api-key", KEYS["ada"]]
    with local_server(*flags, key=KEYS["ada"]) as server:
        replies = json.loads((SAMPLES / "v1.json").read_text())
        for path, wanted in replies.items():
            reply = server.http.get(path)
            assert (events_of(reply) if "stream=true" in path else reply.json()) == wanted
        entries = [reply for reply in replies.values() if "id" in reply]
        chained = next(entry for entry in entries if entry.get("previous_response_id"))
        server.post(RESPONSES, input=SHORT, previous_response_id=chained["id"])
        assert all(text in prompts_of(server, 1)[0] for text in ("Darker.", '"level": 4', "Dimmed."))
        assert counted_bytes(location) == true_bytes(location)
        for path in filter(lambda path: "id" in replies[path], replies):
            assert server.http.delete(path).status_code == 200
        assert counted_bytes(location) == true_bytes(location)
    assert differences_from_the_tables(location) == []


def open_with_the_others(location, barrier):
    barrier.wait()
    assert open_store(location, store_timeout=60)._database._is_migrated


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_processes_that_start_at_once_make_the_tables_once(location):
    fork = multiprocessing.get_context("fork")
    barrier = fork.Barrier(4)
    processes = [fork.Process(target=open_with_the_others, args=(location, barrier)) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * 4
    assert sql(location, f"SELECT * FROM {VERSION_TABLE}") == [(known_versions()[0],)]
    assert differences_from_the_tables(location) == []


@in_event_loop
async def test_a_newer_format_is_refused_at_the_start_and_while_running(location):
    store = open_store(location)
    async with store.running():
        response_id = await keep(store, "Hi.")
        sql(location, f"UPDATE {VERSION_TABLE} SET version_num = '999'")
        with pytest.raises(StartupError, match="format 999, from a newer release"):
            open_store(location)

        async def is_refused():
            try:
                await store.response(OWNER, response_id)
            except ApiError as error:
                return error.code == "store_unavailable"

        await eventually(is_refused)


def test_another_programs_file_is_left_as_it_is(tmp_path):
    path = tmp_path / "theirs.db"
    sql(str(path), "CREATE TABLE alembic_version (version_num TEXT)")
    before = path.read_bytes()
    with pytest.raises(StartupError, match="another program's tables"):
        open_store(str(path))
    assert path.read_bytes() == before


@in_event_loop
async def test_a_postgres_database_can_be_shared_but_not_our_names_in_it(postgres):
    shared, taken = postgres.new_database(), postgres.new_database()
    sql(shared, "CREATE TABLE alembic_version (version_num TEXT); CREATE TABLE responses (id TEXT)")
    store = open_store(shared)
    async with store.running():
        await keep(store, "Hi.")
    sql(taken, "CREATE TABLE prefrontal_items (name TEXT)")
    with pytest.raises(StartupError, match="another program's tables"):
        open_store(taken)
