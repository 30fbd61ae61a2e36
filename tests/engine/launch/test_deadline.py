"""The deadline of a restart: on a fake clock, and under the real supervisor over stub engines."""

import asyncio
import threading
from multiprocessing import Pipe
from types import SimpleNamespace
from unittest import mock

import pytest

from app.engine.launch.pipe_messages import ENGINE_EXITED, HostReport, Stage
from app.engine.launch.supervisor import RestartDeadline, Supervisor
from app.settings import Settings
from tests.support.chat import CHAT
from tests.support.replay import saying
from tests.support.supervised_server import SupervisedServer, _StubGroup


@pytest.fixture
def clock(monkeypatch):
    """`due` is when the timer that is running would go off."""
    clock = SimpleNamespace(now=0, due=None)

    def timer(seconds, *_):
        due = clock.now + seconds
        return mock.Mock(start=lambda: setattr(clock, "due", due), cancel=lambda: setattr(clock, "due", None))

    monkeypatch.setattr("app.engine.launch.supervisor.time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr("app.engine.launch.supervisor.Timer", timer)
    return clock


@pytest.mark.parametrize(
    ("given", "first_launch", "timeout"), [(None, 10, 120), (None, 400, 1200), (7, 400, 7)]
)
def test_the_deadline_is_drawn_from_the_first_launch_and_logged_once(clock, given, first_launch, timeout):
    deadline = RestartDeadline(given, None)
    clock.now = first_launch
    with mock.patch("app.engine.launch.supervisor.logger") as logger:
        for death in (5000, 9000):
            deadline.note_serving()
            assert clock.due is None
            clock.now = death
            deadline.note_death()
            assert clock.due == death + timeout
    assert [call.args[1] for call in logger.info.call_args_list] == [timeout]


def test_failed_starts_share_it_and_pauses_and_trials_do_not_count(clock):
    deadline = RestartDeadline(100, None)
    deadline.note_death()
    clock.now = 30
    deadline.end_trial()
    deadline.note_death()
    deadline.postpone(4)
    assert clock.due == 104
    for end in (deadline.end_trial, deadline.note_death):
        deadline.begin_trial(600)
        assert clock.due == clock.now + 700
        clock.now += 500
        end()
        assert clock.due == clock.now + 100


HANGS = {
    "loading the model": None,
    "let go of it": "app.generation.service.Service.lose",
    "join it": "app.engine.client.engine.Engine.learn_task",
}


@pytest.mark.parametrize("phase", HANGS)
def test_a_restart_that_hangs_ends_the_server(monkeypatch, phase):
    async def hang(*_):
        await asyncio.sleep(30)

    with SupervisedServer("--engine-restart-timeout", 0.4) as server:
        if HANGS[phase]:
            monkeypatch.setattr(HANGS[phase], hang)
        else:
            server.may_load.clear()
        server.kill_after(0)
        with server.open_stream(messages=saying("a")):
            assert server.has_given_up.wait(60)
        assert "not serving again 0.4 s after it died" in server.supervisor.failure
        assert phase in server.supervisor.failure


def test_it_passes_while_the_supervisor_waits_for_a_process_that_cannot_be_killed(monkeypatch):
    is_gone = threading.Event()
    with SupervisedServer("--engine-restart-timeout", 0.2) as server:
        end = _StubGroup.end
        monkeypatch.setattr(_StubGroup, "end", lambda *arguments: is_gone.wait(60) and end(*arguments))
        server.kill_after(0)
        server.http.post(CHAT, json={"messages": saying("a")})
        assert server.has_given_up.wait(60)
        is_gone.set()
        assert "its processes to end" in server.supervisor.failure


@pytest.mark.slow
def test_a_trial_that_hangs_for_longer_still_finds_its_culprit():
    with SupervisedServer("--engine-restart-timeout", 2, "--engine-stall-timeout", 3) as server:
        events = server.events(CHAT, messages=saying(" a", repeat=9, crash=3, by="hang"))
        assert events[-1]["error"]["code"] == "request_quarantined"
        server.wait_ready()
        assert not server.has_given_up.is_set()


def test_a_headless_server_exits_with_its_engines_and_never_restarts_them():
    reports, host = Pipe(duplex=False)
    host.send(HostReport(Stage.DOWN, reason=ENGINE_EXITED))
    group = mock.Mock(reports=reports)
    with mock.patch("app.engine.launch.supervisor.EngineGroup", return_value=group) as start:
        supervisor = Supervisor(Settings(headless=True), [], [], give_up=lambda: None)
        supervisor.run()
    assert (start.call_count, group.end.call_count, supervisor.failure) == (1, 1, ENGINE_EXITED)
