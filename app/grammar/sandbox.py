"""Runs work on a client's input in a process of its own, so that a crash, or too much time or memory, costs
only that request.

Starting Python for each job would take a second. So one template process builds an object once, and forks
for each call of one of its methods. The template never reads a job, and nothing of a job outlives it.
"""

import asyncio
import fcntl
import gc
import os
import pickle
import resource
import select
import signal
import socket
import subprocess
import sys
import traceback
from contextlib import suppress
from typing import Any

import psutil

from app.errors import ApiError
from app.heap import trim_heap

CPU_SECONDS = 3
MEMORY_BYTES = 2**28
# Less than any thread of the engine has, so that what fits here fits there.
STACK_BYTES = 2**22
MOST_JOBS = 8
_DEEPEST = 5000

# The template must stay one thread, since it forks. Unless it is barred, xgrammar's loader imports PyTorch.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_PROGRAM = f"import sys; sys.modules['torch'] = None; from {__name__} import serve; serve()"


class Overrun(Exception):
    """A job's process ended without a result."""


class Sandbox:
    """Calls the methods of `factory(*arguments)`. The template ends when this process does."""

    def __init__(self, factory: type, *arguments: Any) -> None:
        self._recipe = pickle.dumps((factory, arguments))
        self.room = asyncio.Semaphore(MOST_JOBS)
        self._reviving = asyncio.Lock()
        self._start()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._template = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM],
                stdin=theirs.fileno(),
                env=os.environ | _ENVIRONMENT,
                # A Ctrl-C is for the server, which may still have requests to finish.
                start_new_session=True,
            )
        self._control.sendall(self._recipe)
        if not self._control.recv(1):
            raise RuntimeError("The process that compiles grammars failed to start.")

    def close(self) -> None:
        self._control.close()
        self._template.wait()

    async def call(self, job: bytes) -> Any:
        """`job` is a pickled method name and arguments. The caller holds `room`. To cancel kills the job."""
        await self._revive()
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [b"j"], [theirs.fileno()])
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        try:
            writer.write(job)
            outcome, value = pickle.loads(await reader.read())
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            raise Overrun from None
        finally:
            writer.transport.abort()
        if outcome == "refused":
            raise ApiError(value[0], param=value[1])
        if outcome == "failed":
            raise RuntimeError(f"A job failed in the sandbox:\n{value}")
        return value

    async def _revive(self) -> None:
        """No job can end the template, but the kernel may, when memory runs out."""
        async with self._reviving:
            if self._template.poll() is not None:
                self._control.close()
                await asyncio.shield(asyncio.to_thread(self._start))


def serve() -> None:
    """The template process."""
    control = socket.socket(fileno=sys.stdin.fileno())
    factory, arguments = pickle.load(control.makefile("rb"))
    worker = factory(*arguments)
    trim_heap()
    most_memory = psutil.Process().memory_info().vms + MEMORY_BYTES
    # A job is short, and a collection would touch, and so copy, every page of the template.
    gc.disable()
    signal.signal(signal.SIGCHLD, _reap)
    control.send(b"r")
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        if os.fork() == 0:
            try:
                _confine(most_memory)
                _work(worker, socket.socket(fileno=descriptors[0]))
            finally:
                os._exit(0)
        os.close(descriptors[0])
    # The front-end has gone. Taking the vocabulary apart would only make this process outlive it for longer.
    os._exit(0)


def _reap(*_: object) -> None:
    """With SIGCHLD ignored the kernel would do this, but the jobs' CPU time would then count for nobody."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _confine(most_memory: int) -> None:
    # Native libraries print what they fail on, which is the client's text.
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    for limit, value in (
        (resource.RLIMIT_CPU, CPU_SECONDS),
        (resource.RLIMIT_AS, most_memory),
        (resource.RLIMIT_STACK, STACK_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(limit, (value, value))
    sys.setrecursionlimit(_DEEPEST)


def _work(worker: Any, connection: socket.socket) -> None:
    method, arguments = pickle.load(connection.makefile("rb"))
    # The caller has no more to say, so the next event is that it hangs up. SIGIO then ends this process, even
    # within native code that holds the GIL.
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([connection], [], [], 0)[0]:
        return
    try:
        result = "done", getattr(worker, method)(*arguments)
    except ApiError as error:
        result = "refused", (error.message, error.param)
    except (MemoryError, RecursionError):
        return
    except Exception as error:
        # This goes to the log, so it leaves out the message, which may quote the client.
        result = "failed", "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__
    fcntl.fcntl(connection, fcntl.F_SETFL, 0)
    connection.sendall(pickle.dumps(result))
