"""Limits a minute, priorities and reloading, as clients and operators meet them."""

import multiprocessing
from types import SimpleNamespace
from unittest import mock

import pytest

from app.keys import find_key
from app.logs import logger
from app.runtime.reloading import KeyReloader, follow_keys
from tests.support.chat import CHAT
from tests.support.client import wait_until
from tests.support.replay import saying
from tests.support.wire import beside, new_service

FILE = """\
sk-gone name=gone
sk-stays name=stays max_sequences=1
sk-slow requests_per_minute=2
sk-sdk requests_per_minute=60
sk-small tokens_per_minute=3000
sk-long tokens_per_minute=1000
sk-first priority=-5
sk-last priority=7
"""
ENDLESS = {"messages": saying(["<think>", " on" * 15_000], repeat=2), "include_reasoning": False}


@pytest.fixture(scope="module")
def server(hermes, tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys"
    path.write_text(FILE)
    with (
        mock.patch("app.runtime.reloading.POLL_SECONDS", 0.05),
        mock.patch.object(logger, "warning") as warning,
        beside(hermes, api_key_file=str(path)) as server,
    ):
        server.key_file, server.warning = path, warning
        yield server


def chat(server, key, **fields):
    return server.http.post(CHAT, json={"messages": saying("a")} | fields, headers={"x-api-key": key})


def test_requests_a_minute(server):
    responses = [chat(server, "sk-slow", stream=stream) for stream in (False, True, True)]
    assert [each.status_code for each in responses] == [200, 200, 429]
    assert [each.headers["x-ratelimit-remaining-requests"] for each in responses] == ["1", "0", "0"]
    refused = responses[-1]
    assert (
        refused.headers["x-ratelimit-limit-requests"] == "2"
        and "x-ratelimit-limit-tokens" not in refused.headers
    )
    assert (
        refused.json()["error"]["type"] == "rate_limit_error"
        and 0 < int(refused.headers["retry-after"]) <= 30
    )
    assert server.http.get("/v1/models", headers={"x-api-key": "sk-slow"}).status_code == 200
    assert not any("ratelimit" in name for name in chat(server, "sk-first").headers)


def test_the_sdk_waits_as_it_is_told_and_is_then_served(server):
    service = server.service
    service.admission.rates.requests.spend(find_key(service.keys, b"sk-sdk").index, 0, 60)
    client = server.openai.with_options(api_key="sk-sdk", max_retries=1)
    assert client.chat.completions.create(model="", messages=saying("a")).choices[0].message.content == "a"


def test_tokens_a_minute(server):
    response = chat(server, "sk-small", messages=saying(" on", repeat=2500, step=500))
    left = 3000 - response.json()["usage"]["total_tokens"]
    assert left <= int(response.headers["x-ratelimit-remaining-tokens"]) < 2000
    refused = chat(server, "sk-small", messages=[{"role": "user", "content": " on" * 2500}])
    assert (refused.status_code, refused.headers["x-ratelimit-limit-tokens"]) == (429, "3000")


def test_output_counts_while_it_is_written(server):
    def remaining():
        return server.http.get("/v1/models", headers={"x-api-key": "sk-long"}).headers[
            "x-ratelimit-remaining-tokens"
        ]

    with server.open_stream(key="sk-long", **ENDLESS):
        wait_until(lambda: remaining() == "0")
        assert not server.is_idle()
    wait_until(server.is_idle)


@pytest.mark.parametrize(
    ("key", "asked", "granted", "adjusted"),
    [
        ("sk-first", None, -5, None),
        ("sk-first", -9, -5, "priority=-5"),
        ("sk-first", 3, 3, None),
        ("sk-last", 0, 7, None),
        ("sk-last", 2, 7, "priority=7"),
        ("sk-stays", -9, 0, "priority=0"),
    ],
)
def test_a_client_cannot_outrank_its_key(server, key, asked, granted, adjusted):
    response = chat(server, key, priority=asked)
    assert (server.stub.received[-1].priority, response.headers.get("x-request-adjusted")) == (
        granted,
        adjusted,
    )


def test_priorities_that_the_scheduler_ignores_get_a_warning(server):
    wait_until(lambda: server.warning.called)
    server.warning.assert_called_once()
    assert "--scheduling-policy priority" in server.warning.call_args[0][0]


def test_a_revoked_key_stops_while_another_keys_stream_goes_on(server):
    assert chat(server, "sk-gone").status_code == 200
    with server.open_stream(key="sk-stays", **ENDLESS) as stream:
        assert stream.recv(12) == b"HTTP/1.1 200"
        server.key_file.write_text("\n".join([*reversed(FILE.splitlines()[1:]), "sk-new max_sequences=1\n"]))
        wait_until(lambda: chat(server, "sk-gone").status_code == 401)
        # The stream still runs, and still counts against its own key alone.
        assert [chat(server, key).status_code for key in ("sk-stays", "sk-new")] == [429, 200]
    wait_until(lambda: chat(server, "sk-stays").status_code == 200)


@pytest.fixture
def mounted(tmp_path, monkeypatch):
    """A key file as Kubernetes mounts a Secret, and its reloader, which the test polls."""
    (tmp_path / "v1").mkdir()
    (tmp_path / "v1" / "keys").write_text("sk-one\nsk-two-long max_sequences=64\n")
    (tmp_path / "..data").symlink_to("v1")
    path = tmp_path / "keys"
    path.symlink_to("..data/keys")
    said = []
    for level in ("info", "error"):
        monkeypatch.setattr(logger, level, lambda text, *values: said.append(text % values))
    first, second = (new_service(api_key_file=str(path), api_key=["sk-flag"]) for _ in range(2))
    receiving, sending = multiprocessing.Pipe(duplex=False)
    follow_keys(second, receiving)
    reloader = KeyReloader(first, str(path), [sending])

    def settle():
        for _ in range(4):
            reloader.poll()

    settle()
    with sending:
        yield SimpleNamespace(
            path=path, first=first, second=second, said=said, poll=reloader.poll, settle=settle
        )


def swap_symlink(path, text):
    (path.parent / "v2").mkdir()
    (path.parent / "v2" / "keys").write_text(text)
    (path.parent / "..tmp").symlink_to("v2")
    (path.parent / "..tmp").replace(path.parent / "..data")


def rename_over(path, text):
    path.with_name("draft").write_text(text)
    path.with_name("draft").replace(path)


@pytest.mark.parametrize("save", [swap_symlink, rename_over, lambda path, text: path.write_text(text)])
def test_every_front_end_gets_the_new_keys_and_none_changes_its_identity(mounted, save):
    before = find_key(mounted.first.keys, b"sk-two-long")
    save(mounted.path, "sk-three\nsk-four\nsk-two-long max_sequences=64")
    mounted.settle()
    wait_until(lambda: mounted.second.keys == mounted.first.keys)
    found = [find_key(mounted.second.keys, secret) for secret in (b"sk-flag", b"sk-one", b"sk-three")]
    assert [key and key.name for key in found] == ["key-1", None, "key-4"]
    assert find_key(mounted.second.keys, b"sk-two-long") == before
    assert mounted.said == [f"Reloaded {mounted.path}: added key-4, key-5; revoked key-2"]


@pytest.mark.parametrize(
    "data",
    [
        None,
        b"",
        b"# none\n",
        b"sk-one\nsk-two-long max_sequences=\n",
        b"sk-one\nsk-two",
        b"sk-one\nsk-two-long ",
        b"sk-one\nsk-two-long max_sequences=6",
        b"\0" * 40,
    ],
)
def test_a_broken_file_keeps_the_keys_and_says_so_once(mounted, data):
    keys = mounted.first.keys
    mounted.path.unlink()
    if data is not None:
        mounted.path.write_bytes(data)
    mounted.settle()
    (message,) = mounted.said
    assert (
        mounted.first.keys is keys
        and message.endswith("The keys stay as they were.")
        and "sk-" not in message
    )
    mounted.path.write_text("sk-mended\n")
    mounted.settle()
    assert find_key(mounted.first.keys, b"sk-mended")


def test_a_file_that_is_still_being_written_is_passed_over(mounted):
    keys = mounted.first.keys
    for text in ("", "sk-one\n", "sk-one\nsk-two-long max_sequences=64\n"):
        mounted.path.write_text(text)
        mounted.poll()
    mounted.settle()
    assert mounted.first.keys is keys and mounted.said == []
