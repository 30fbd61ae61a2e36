"""The value of --store, as people type it."""

import stat
import subprocess
import sys

import pytest

from app.cli.flags import parse_serve_flags
from app.errors import StartupError
from app.store.database.postgres import postgres_parameters
from tests.support.postgres import PASSWORD, USER
from tests.support.protocols import RESPONSES
from tests.support.stores import CONVERSATIONS, in_event_loop, keep, open_store, sql


@pytest.mark.parametrize(
    ("typed", "path"),
    [
        ("responses.db", "work/responses.db"),
        ("new/folders/r.db\n", "work/new/folders/r.db"),
        ("~/my store.db", "home/my store.db"),
        ("a?mode=ro#b%20c.db", "work/a?mode=ro#b%20c.db"),
        ("sqlite:///r.db", "work/r.db"),
        ("sqlite:///~/r.db", "home/r.db"),
        ("sqlite:///{root}/r.db", "r.db"),
    ],
)
@in_event_loop
async def test_paths(tmp_path, monkeypatch, typed, path):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    store = open_store(typed.format(root=tmp_path))
    async with store.running():
        response_id = await keep(store, "Hi.")
    assert sql(str(tmp_path / path), "SELECT id FROM prefrontal_responses") == [(response_id,)]
    assert stat.S_IMODE((tmp_path / path).stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (".", "is a folder"),
        ("data/", "is a folder"),
        ("notes.txt", "not a database"),
        ("notes.txt/r.db", "can't make the folder"),
        (":memory:", "takes the path"),
        ("sqlite://", "takes the path"),
        ("on", "takes the path"),
        ("mysql://ada:hunter2@127.0.0.1/db", "takes the path"),
        ("postgresql:/ada:hunter2@127.0.0.1/db", "takes the path"),
        ("host=127.0.0.1 password=hunter2", "takes the path"),
        ("postgresql://ada:hunter2@127.0.0.1/db?colour=red", "malformed"),
        ("postgresql://ada:hunter2/db", "port is no number"),
    ],
)
def test_refusals_say_why_and_hold_no_password(tmp_path, monkeypatch, typed, message):
    monkeypatch.chdir(tmp_path)
    notes = "These are someone's notes. " * 99
    (tmp_path / "notes.txt").write_text(notes)
    with pytest.raises(StartupError, match=message) as caught:
        open_store(typed)
    assert str(caught.value).startswith("--store") and "hunter2" not in str(caught.value)
    assert [path.read_text() for path in tmp_path.iterdir()] == [notes]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("ada:a@b/c?d#e%f@db:6432/x", {"user": "ada", "password": "a@b/c?d#e%f", "port": "6432"}),
        ("ada:a%40b@db/x?sslmode=require", {"user": "ada", "password": "a@b", "sslmode": "require"}),
        ("db:5432/x?user=ada@lab&password=a@b", {"user": "ada@lab", "password": "a@b", "port": "5432"}),
        ("/x?host=db", {}),
    ],
)
def test_urls(url, expected):
    assert postgres_parameters(url) == {"host": "db", "dbname": "x"} | expected


@in_event_loop
async def test_a_real_server_with_a_password_that_is_not_escaped(postgres):
    address = postgres.new_database().rpartition("@")[2]
    store = open_store(f"postgres://{USER}:{PASSWORD}@{address}?sslmode=disable\n")
    async with store.running():
        await keep(store, "Hi.")
    for url, message in {
        f"postgresql://{USER}:hunter2@{address}": "password authentication failed",
        f"postgresql+asyncpg://{USER}:{PASSWORD}@{address}_typo": "does not exist",
        f"postgresql://{USER}:{PASSWORD}@{address}?sslmode=require": "SSL was required",
        f"postgresql://{USER}:{PASSWORD}@{address}?sslmode=yes": "invalid sslmode",
        postgres.new_database("ENCODING LATIN1 TEMPLATE template0"): "needs UTF8",
    }.items():
        with pytest.raises(StartupError, match=message) as caught:
            open_store(url)
        assert PASSWORD not in str(caught.value) and "hunter2" not in str(caught.value)


def test_the_variable_the_file_and_the_flag(tmp_path, monkeypatch):
    url, config = "postgresql://ada:hunter2@127.0.0.1/db", tmp_path / "flags.yaml"
    monkeypatch.setenv("PREFRONTAL_STORE", url)
    settings, _ = parse_serve_flags(["model"])
    assert settings.store == url and "hunter2" not in repr(settings)
    config.write_text("store: ~/my store.db\nstore-retention-days: 0.5")
    settings, engine_flags = parse_serve_flags(["model", "--config", str(config)])
    assert (settings.store, settings.store_retention_days, engine_flags) == ("~/my store.db", 0.5, ["model"])
    assert parse_serve_flags(["model", "--config", str(config), "--store=r.db"])[0].store == "r.db"
    config.write_text("store: a:hunter2: b")
    with pytest.raises(StartupError, match="line 1") as caught:
        parse_serve_flags(["model", "--config", str(config)])
    assert "hunter2" not in str(caught.value)


def test_without_the_flag_the_routes_name_it(xml):
    for method, path in [("GET", f"{RESPONSES}/resp_1"), ("POST", CONVERSATIONS)]:
        reply = xml.http.request(method, path)
        assert reply.status_code == 400 and "--store" in reply.json()["error"]["message"]


@pytest.mark.slow
def test_without_the_flag_no_database_library_is_imported():
    program = (
        "import sys, app.runtime.front_end; print({'sqlalchemy', 'alembic', 'psycopg'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"
