"""Senders whose requests keep killing the engine, under the real supervisor and over stub engines."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

from app.engine.engine_request import Sender
from app.engine.quarantine import Quarantine
from app.generation.task import Caller
from app.keys import ANONYMOUS
from tests.replay.replay_script import Player
from tests.support.chat import CHAT, COMPLETIONS
from tests.support.client import wait_until
from tests.support.replay import say, saying
from tests.support.supervised_server import SupervisedServer

HELD_OFF = "prefrontal_held_off_senders_total"
ENDLESS = saying(" on", repeat=20_000)
KEYS = ("--api-key", "sk-a", "sk-b")
A, B = {"authorization": "Bearer sk-a"}, {"authorization": "Bearer sk-b"}


def new_poison(crash, **script):
    return {"prompt": secrets.token_hex(4) + say(" a", repeat=999, crash=crash, **script), "max_tokens": 999}


def outcome(server, body, headers=None):
    """The code of the error that `body` gets once the server is ready, or None."""
    server.wait_ready()
    return server.http.post(COMPLETIONS, json=body, headers=headers).json().get("error", {}).get("code")


def harmless(server, headers=None):
    return outcome(server, {"prompt": say("a")}, headers)


@contextmanager
def bystanders(server, key=None):
    """Two streams, which must outlast the block."""
    with ExitStack() as streams:
        for _ in range(2):
            streams.enter_context(server.open_stream(key=key, messages=ENDLESS)).recv(1)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 2)
        yield
        server.wait_ready()
        assert server.metric("prefrontal_open_sequences") == 2
        wait_until(lambda: server.metric("vllm:num_requests_running") == 2)
    assert not server.has_given_up.is_set()


@pytest.mark.parametrize(
    ("crash", "by", "before"),
    [
        (0, "raise", ["engine_unavailable"] * 3),
        (3, "exit", ["request_quarantined"] * 2),
        pytest.param(-1, "kill", ["engine_unavailable"] * 3, marks=pytest.mark.slow),
    ],
)
def test_varied_fatal_requests_are_stopped_and_replies_to_the_same_address_go_on(crash, by, before):
    with SupervisedServer("--max-engine-restarts", 2) as server, bystanders(server):
        holds = server.metric(HELD_OFF)
        outcomes = [outcome(server, new_poison(crash, by=by)) for _ in range(8)]
        assert outcomes == before + ["sender_held_off"] * (8 - len(before))
        assert (server.restarts, server.metric(HELD_OFF)) == (6, holds + 1)


def test_a_hold_is_one_keys_alone_and_grows_with_each_culprit(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("app.engine.quarantine.time", clock)
    with SupervisedServer(*KEYS) as server, bystanders(server, "sk-b"):
        assert outcome(server, new_poison(3), A) == "request_quarantined"
        assert harmless(server, A) is None
        for seconds in (60, 240):
            assert outcome(server, new_poison(3), A) == "request_quarantined"
            server.wait_ready()
            refusals = server.metric("prefrontal_rejections_total", reason="sender_held_off")
            response = server.http.post(CHAT, json={"messages": saying("a"), "stream": True}, headers=A)
            assert (response.status_code, response.headers["retry-after"]) == (429, str(seconds))
            assert "with this key have repeatedly made the engine crash" in response.text
            assert server.metric("prefrontal_rejections_total", reason="sender_held_off") == refusals + 1
            assert harmless(server, B) is None
            clock.now += seconds
            assert harmless(server, A) is None


def test_a_restart_does_not_use_a_hold_up(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("app.engine.quarantine.time", clock)
    quarantine, sender = Quarantine(), Sender("192.0.2.1")
    quarantine.hold_off(sender, 60)
    clock.now = 600
    quarantine.start_holds()
    clock.now = 659
    assert quarantine.refusal_of(sender).retry_after == 1
    assert quarantine.refusal_of(Sender("192.0.2.2")) is None


def test_a_client_that_leaves_before_its_request_resumes_is_held_off_too():
    with SupervisedServer() as server:
        for crash in (5, 50, 100):
            server.may_load.clear()
            with server.open_stream(COMPLETIONS, **new_poison(crash)):
                wait_until(lambda: not server.is_ready())
            wait_until(lambda: not server.metric("prefrontal_open_sequences"))
            server.may_load.set()
            server.wait_ready()
        assert harmless(server) == "sender_held_off"


def test_a_key_gains_nothing_by_sending_many_at_once():
    with SupervisedServer(*KEYS) as server, ThreadPoolExecutor() as pool:
        server.core.stub.controls.is_paused = True
        replies = [pool.submit(outcome, server, new_poison(5), A) for _ in range(4)]
        wait_until(lambda: len(server.core.stub.received) == 4)
        server.core.stub.controls.is_paused = False
        assert sorted(each.result() for each in replies) == ["request_quarantined"] * 3 + ["sender_held_off"]


def test_requests_that_were_lost_with_their_culprit_are_not_tried_one_restart_each():
    with SupervisedServer() as server:
        for _ in range(2):
            server.wait_ready()
            server.core.stub.controls.is_paused = True
            with ExitStack() as streams:
                for _ in range(10):
                    streams.enter_context(server.open_stream(COMPLETIONS, **new_poison(0)))
                wait_until(lambda: len(server.core.stub.received) == 10)
                restarts, server.core.stub.controls.is_paused = server.restarts, False
                wait_until(lambda restarts=restarts: server.restarts > restarts)
        assert (harmless(server), server.restarts) == ("sender_held_off", 5)


def test_a_sender_whose_requests_were_only_in_flight_at_deaths_is_never_held_off():
    with SupervisedServer("--max-engine-restarts", 100) as server:
        counts = [server.metric(name) for name in (HELD_OFF, "prefrontal_quarantined_requests_total")]
        for _ in range(6):
            server.wait_ready()
            server.kill_after(0)
            assert outcome(server, {"prompt": secrets.token_hex(4) + say("a")}) == "engine_unavailable"
        assert harmless(server) is None
        assert [server.metric(name) for name in (HELD_OFF, "prefrontal_quarantined_requests_total")] == counts


def test_the_quarantine_does_not_tell_one_key_what_another_has_sent(tmp_path):
    (tmp_path / "keys").write_text("sk-a group=team\nsk-b\nsk-c group=team\n")
    with SupervisedServer("--api-key-file", tmp_path / "keys") as server:
        # Only its first runs are fatal, so whoever is let in with it later gets a reply.
        body = {"prompt": "Private words", "max_tokens": 9}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("tests.replay.replay_script.Player.load", _crashing_on_long_prompts())
            assert outcome(server, body, A) == "request_quarantined"
        assert outcome(server, body, B) is None
        assert outcome(server, body, {"authorization": "Bearer sk-c"}) == "request_quarantined"
        assert outcome(server, body | {"cache_salt": "new"}, A) == "request_quarantined"


def _crashing_on_long_prompts():
    """The harmless request before the trials has one token."""
    load = Player.load

    def load_poisoned(player, prompt, params, queued="", position=0):
        return load(player, prompt, params, say(" a", repeat=9, crash=3) * (len(prompt) > 1), position)

    return load_poisoned


@pytest.mark.parametrize(
    ("first", "second", "are_one"),
    [
        ("2001:db8:0:1::1", "2001:db8:0:1:ffff::2", True),
        ("2001:db8:0:1::1", "2001:db8:0:2::1", False),
        ("::ffff:192.0.2.1", "::ffff:192.0.2.2", False),
        ("::ffff:192.0.2.1", "192.0.2.1", True),
        ("192.0.2.1", "192.0.2.2", False),
    ],
)
def test_an_ipv6_network_is_one_sender(first, second, are_one):
    senders = {Caller(ANONYMOUS, "id", 0, address=address).sender for address in (first, second)}
    assert (len(senders) == 1) == are_one
