"""A local server under the real supervisor, which restarts stub engines in a few milliseconds."""

import math
import pickle
import threading
from collections import deque
from contextlib import ExitStack
from multiprocessing import Pipe
from unittest import mock

from app.engine.launch.pipe_messages import Death, HostReport, Stage
from app.engine.launch.supervisor import Supervisor
from app.errors import engine_lost
from app.generation.served_model import ServedModel
from app.runtime.supervisor_client import SupervisorClient
from tests.support.client import wait_until
from tests.support.local_server import LocalServer, on_loop

_DEATHS = {"exit": Death.FAILED, "kill": Death.KILLED}
_models = {}


def _one_model(checkpoint, settings):
    """Making one takes seconds."""
    if checkpoint.source not in _models:
        _models[checkpoint.source] = ServedModel(checkpoint, settings)
        _models[checkpoint.source].compiler.close = lambda: None  # The next server needs it.
    return _models[checkpoint.source]


class SupervisedServer(LocalServer):
    """Only one can run at a time. `flags` must not concern the model."""

    def __init__(self, *flags, **options):
        # For each of the coming launches, the steps after which it is killed.
        self.lifespans = deque()
        # While this is clear, a new launch stays in loading.
        self.may_load = threading.Event()
        self.may_load.set()
        self.restarts = -1
        self.has_given_up = threading.Event()
        with mock.patch("tests.support.local_server.ServedModel", _one_model):
            super().__init__(*flags, **options)
        self.wait_ready()

    def wait_ready(self):
        wait_until(self.is_ready)

    def kill_after(self, steps, *later_lifespans):
        self.lifespans.extend(later_lifespans)
        self.core.stub.steps_left = steps

    def _start_engine(self):
        self._patches = ExitStack()
        for target, replacement in {
            "app.engine.launch.supervisor.EngineGroup": lambda *_: _StubGroup(self),
            "app.engine.launch.supervisor._FIRST_BACK_OFF": 0,
            "app.engine.client.engine._HEARTBEAT_SECONDS": 0.1,
            "app.runtime.supervisor_client.gc": mock.Mock(),
        }.items():
            self._patches.enter_context(mock.patch(target, replacement))
        self._pipe, theirs = Pipe()

        async def follow():
            client = SupervisorClient(self.core.service, theirs, 0, lambda: None, lambda: None)
            client._model, client._connector = self.core.model, self.core.connector
            client.start()

        on_loop(follow())
        self.supervisor = Supervisor(self.core.service.settings, [], [self._pipe], self.has_given_up.set)
        self.supervisor.start()

    def _stop_engine(self):
        async def detach():
            self.core.service.detach(engine_lost())

        self.may_load.set()
        # A thread that is connecting would wait for minutes.
        wait_until(lambda: self.core.service.ready or self.has_given_up.is_set())
        self.supervisor.stop()
        on_loop(detach())
        self._pipe.close()
        self._patches.close()


class _StubGroup:
    """Stands in for `EngineGroup`, with a thread for its host."""

    def __init__(self, server):
        server.restarts += 1
        self._server = server
        self.reports, self._to_supervisor = Pipe(duplex=False)
        self._host = threading.Thread(target=self._run_host)
        self._is_loaded = threading.Event()
        self._host.start()

    def is_alive(self):
        return True

    def is_frozen(self):
        return False

    def end(self, grace_seconds):
        self._is_loaded.wait()
        self._server.core.stop_stub()
        self._host.join()
        self.reports.close()
        self._to_supervisor.close()

    def _run_host(self):
        server = self._server
        self._to_supervisor.send(HostReport(Stage.CONFIGURED, (pickle.dumps(server.core.config),)))
        server.may_load.wait()
        addresses = server.core.start_stub(server.lifespans.popleft() if server.lifespans else math.inf)
        stub = server.core.stub
        self._is_loaded.set()
        self._to_supervisor.send(HostReport(Stage.READY, (pickle.dumps(addresses),)))
        stub.join()
        if stub.crashed_by in _DEATHS:
            self._to_supervisor.send(HostReport(Stage.DOWN, reason="Exited.", death=_DEATHS[stub.crashed_by]))
