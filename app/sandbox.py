"""Runs work on a client's input in a process of its own, where a crash or an overrun costs only that request.

Starting Python for each job would take a second. So a fork server builds an object once, and forks for each
call of one of its methods. The fork server never reads a job, and nothing of a job outlives it.
"""

import asyncio
import faulthandler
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
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil

from app.errors import ApiError, unavailable
from app.heap import trim_heap
from app.work import FairSemaphore

# Less than any thread of the engine has, so that what fits here fits there.
STACK_BYTES = 2**22
_MAX_RECURSION = 5000

# A process that forks must have only one thread.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
# Unless it is barred, xgrammar's loader imports PyTorch.
_BAR_TORCH = "import sys; sys.modules['torch'] = None; "
_PROGRAM = f"from {__name__} import serve; serve()"

# How a job ended, and its value.
_JobResult = tuple[str, Any]
_OVERRUN: _JobResult = "overrun", None
_BUSY: _JobResult = "busy", None


@dataclass(frozen=True, kw_only=True)
class SandboxLimits:
    """What one job may take, and how many run at once."""

    cpu_seconds: int
    # Address space, on top of the fork server's.
    memory_bytes: int
    max_jobs: int
    max_jobs_per_sender: int
    # A job that sleeps, or gets no CPU, never reaches `cpu_seconds`. Its wait in the queue does not count.
    wall_seconds: float = 60


class Overrun(Exception):
    """A job crashed, or passed its limit on CPU time, memory or depth. Others' load is never the cause."""


class Sandbox:
    """Calls the methods of `factory(*arguments)`, each in a forked process with limits.

    The fork server ends when this process does. If `lazy`, it starts with the first job.
    """

    def __init__(
        self,
        factory: type,
        *arguments: Any,
        limits: SandboxLimits,
        allows_torch: bool = False,
        lazy: bool = False,
    ) -> None:
        self._setup = pickle.dumps((factory, arguments, limits))
        self._program = _PROGRAM if allows_torch else _BAR_TORCH + _PROGRAM
        self._limits = limits
        self.semaphore = FairSemaphore(limits.max_jobs, limits.max_jobs_per_sender)
        self._threads = ThreadPoolExecutor(limits.max_jobs, thread_name_prefix="sandbox")
        self._fork_server: subprocess.Popen[bytes] | None = None
        self._starting: Future[None] | None = None
        if not lazy:
            self._start()

    def _start(self) -> None:
        self._stop()
        self._control, theirs = socket.socketpair()
        with theirs:
            self._fork_server = subprocess.Popen(
                [sys.executable, "-P", "-c", self._program],
                stdin=theirs.fileno(),
                env=os.environ | _ENVIRONMENT,
                # A Ctrl-C is for the server, which may still have requests to finish.
                start_new_session=True,
            )
        self._control.sendall(self._setup)
        if not self._control.recv(1):
            raise RuntimeError("The sandbox's process failed to start.")

    def _stop(self) -> None:
        if self._fork_server:
            self._control.close()
            self._fork_server.wait()

    def close(self) -> None:
        if self._starting:
            wait([self._starting])
        self._threads.shutdown(wait=False)
        self._stop()

    async def call(self, method: str, *arguments: Any, sender: Hashable = None) -> Any:
        """Wait for the turn of `sender`, or else of the current request's sender, and run a job."""
        async with self.semaphore.held(sender):
            return await self.run(method, *arguments)

    async def run(self, method: str, *arguments: Any) -> Any:
        """Run a job for a caller that already holds `semaphore`. To cancel this kills the job.

        Raises `Overrun`, the method's own `ApiError`, or a 503 if the machine had no room or time for it.
        """
        await self._ensure_fork_server()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            exchange = asyncio.get_running_loop().run_in_executor(
                self._threads, self._exchange, ours, theirs, (method, arguments)
            )
            try:
                await asyncio.wait([exchange], timeout=self._limits.wall_seconds)
            finally:
                if is_late := not exchange.done():
                    ours.shutdown(socket.SHUT_RDWR)  # This ends the job, and wakes the thread.
                    await asyncio.gather(exchange, return_exceptions=True)
        kind, value = _BUSY if is_late else exchange.result()
        if kind == "busy":
            raise unavailable("The server is too busy to handle this request. Try again.", "sandbox_busy")
        if kind == "overrun":
            raise Overrun
        if kind == "refused":
            message, param, code, status = value
            raise ApiError(message, param=param, code=code, status=status)
        if kind == "failed":
            raise RuntimeError(f"A job failed in the sandbox:\n{value}")
        return value

    async def _ensure_fork_server(self) -> None:
        """Start a fork server if none runs. No job can end one, but the kernel may, when memory runs out."""
        if not self._starting or self._starting.done():
            if self._fork_server and self._fork_server.poll() is None:
                return
            self._starting = self._threads.submit(self._start)
        await asyncio.shield(asyncio.wrap_future(self._starting))

    def _exchange(self, ours: socket.socket, theirs: socket.socket, job: object) -> _JobResult:
        """Send the job and read its result, in a thread.

        Both are pickled through the socket, frame by frame. So neither is ever held twice, and the GIL is
        given up after each frame.
        """
        try:
            with theirs:
                socket.send_fds(self._control, [b"j"], [theirs.fileno()])
            with suppress(ConnectionError):  # A job that is too large says so before it has read all.
                _send(ours, job)
            with ours.makefile("rb") as stream:
                if stream.peek(1)[:1] not in (b"", pickle.PROTO):
                    return _OVERRUN  # `faulthandler` wrote this as the job died.
                return pickle.load(stream)
        except RecursionError:
            return _OVERRUN
        except (OSError, EOFError, pickle.UnpicklingError):
            # It ended with no reply: it could not be forked, or the kernel killed it for want of memory.
            return _BUSY


def _send(connection: socket.socket, value: object) -> None:
    pickle.dump(value, SimpleNamespace(write=connection.sendall), pickle.HIGHEST_PROTOCOL)


def serve() -> None:
    """Be the fork server: build the worker, then fork for each job's socket that arrives on stdin."""
    control = socket.socket(fileno=sys.stdin.fileno())
    factory, arguments, limits = pickle.load(control.makefile("rb"))
    worker = factory(*arguments)
    trim_heap()
    max_memory = psutil.Process().memory_info().vms + limits.memory_bytes
    # A job is short, and a collection would touch, and so copy, every page of the fork server.
    gc.disable()
    signal.signal(signal.SIGCHLD, _reap)
    control.send(b"r")
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with suppress(OSError):  # Without room for a process, only this job is lost.
            if os.fork() == 0:
                try:
                    connection = socket.socket(fileno=descriptors[0])
                    _confine(connection, limits.cpu_seconds, max_memory)
                    _run_job(worker, connection)
                finally:
                    os._exit(0)
        os.close(descriptors[0])
    # The front-end has gone. Taking the worker apart would only make this process outlive it for longer.
    os._exit(0)


def _reap(*_: object) -> None:
    """Collect ended jobs. If SIGCHLD were ignored instead, their CPU time would count for no process."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _confine(connection: socket.socket, cpu_seconds: int, max_memory: int) -> None:
    """Put a job's limits on this process, and cut it off from the server's standard streams."""
    # A job that crashes or runs out of CPU time says so as it dies. One that is killed from outside can't.
    faulthandler.enable(connection, all_threads=False)
    faulthandler.register(signal.SIGXCPU, connection, all_threads=False, chain=True)
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds + 1))
    # Native libraries print what they fail on, which is the client's text.
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    for limit, value in (
        (resource.RLIMIT_AS, max_memory),
        (resource.RLIMIT_STACK, STACK_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(limit, (value, value))
    with suppress(OSError):  # When memory runs out, the kernel is to end a job and not the server.
        Path("/proc/self/oom_score_adj").write_text("1000")
    sys.setrecursionlimit(_MAX_RECURSION)


def _run_job(worker: Any, connection: socket.socket) -> None:
    """Read a job from the connection, run it, and send back how it ended."""
    result: _JobResult
    try:
        method, arguments = pickle.load(connection.makefile("rb"))
        # The caller has no more to say, so the next event is that it hangs up. SIGIO then ends this process,
        # even within native code that holds the GIL.
        fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
        if select.select([connection], [], [], 0)[0]:
            return
        result = "done", getattr(worker, method)(*arguments)
    except ApiError as error:
        result = "refused", (error.message, error.param, error.code, error.status)
    except (MemoryError, RecursionError):
        result = _OVERRUN
    except Exception as error:
        # This goes to the log, so it leaves out the message, which may quote the client.
        result = "failed", "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__
    except BaseException:  # A panic in Rust.
        result = _OVERRUN
    fcntl.fcntl(connection, fcntl.F_SETFL, 0)
    _send(connection, result)
