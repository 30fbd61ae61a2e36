"""Holds a stub engine between steps, so that a test can act during a stream on a machine of any speed."""

import threading
from contextlib import contextmanager
from unittest import mock


@contextmanager
def paced(server):
    """Gives `allow(steps)`. The engine runs no other steps, but still takes requests and aborts."""
    stub, steps = server.core.stub, threading.Semaphore(0)
    step = stub._step

    def step_if_allowed():
        if stub._sequences and steps.acquire(blocking=False):
            step()

    with mock.patch.object(stub, "_step", step_if_allowed):
        yield steps.release
