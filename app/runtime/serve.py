"""The main process: it opens the port, supervises the engine, and is the first front-end."""

import contextlib
import multiprocessing
import os
import resource
import signal
import socket
import sys
import tempfile
import threading
from typing import NoReturn

from app.engine.device import allow_cpu_fallback
from app.errors import StartupError
from app.keys import load_keys
from app.logs import configure_logs, logger
from app.settings import Settings
from parsers import choose_family

_WORKER_EXIT_SECONDS = 5


def serve(settings: Settings, engine_flags: list[str]) -> NoReturn:
    configure_logs(settings.log_tracebacks)
    try:
        choose_family(None, settings.reasoning_parser, settings.tool_call_parser)
    except LookupError as error:
        raise StartupError(error.args[0]) from None
    allow_cpu_fallback(settings.device)
    # Each stream is an open file, and the usual soft limit is 1,024.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    with contextlib.ExitStack() as cleanup:
        # prometheus_client reads this on import, so what uses it is imported only below.
        os.environ.pop("PROMETHEUS_MULTIPROC_DIR", None)
        if settings.api_server_count > 1:
            folder = tempfile.TemporaryDirectory(prefix="prefrontal-metrics-", ignore_cleanup_errors=True)
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = cleanup.enter_context(folder)
        failure = (_run_headless if settings.headless else _run_front_ends)(settings, engine_flags)
    if failure:
        print(f"prefrontal: {failure}", file=sys.stderr)
    sys.stderr.flush()
    # A thread may be deep in an import or a tokenizer, and nothing of it is worth waiting for.
    os._exit(1 if failure else 0)


def _run_front_ends(settings: Settings, engine_flags: list[str]) -> str | None:
    keys = load_keys(settings)
    listener, url = _listen(settings)
    logger.info("Listening on %s; loading the model", url)

    from app.engine.supervisor import Supervisor
    from app.generation.admission import Ledger
    from app.runtime.frontend import FrontEnd, Shared, run_worker

    context, count = multiprocessing.get_context("spawn"), settings.api_server_count
    shared = Shared(settings, keys, listener, url, Ledger(count, len(keys)))
    ours, theirs = zip(*(context.Pipe() for _ in range(count)), strict=True)
    first = FrontEnd(shared, 0, theirs[0])
    workers = [context.Process(target=run_worker, args=(shared, i, theirs[i])) for i in range(1, count)]
    for worker, link in zip(workers, theirs[1:], strict=True):
        worker.start()
        link.close()
    supervisor = Supervisor(settings, engine_flags, list(ours), first.stop)
    supervisor.start()
    try:
        first.run()
    finally:
        failure = supervisor.failure
        supervisor.stop()
        for link in ours[1:]:
            link.close()
        for worker in workers:
            worker.join(_WORKER_EXIT_SECONDS)
            worker.kill()
    return failure


def _run_headless(settings: Settings, engine_flags: list[str]) -> str | None:
    from app.engine.supervisor import Supervisor

    done = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: done.set())
    supervisor = Supervisor(settings, engine_flags, [], done.set)
    supervisor.start()
    done.wait()
    supervisor.stop()
    return supervisor.failure


def _listen(settings: Settings) -> tuple[socket.socket, str]:
    host, is_v6 = settings.host, ":" in settings.host
    try:
        listener = socket.create_server(
            (host, settings.port),
            family=socket.AF_INET6 if is_v6 else socket.AF_INET,
            backlog=socket.SOMAXCONN,
            dualstack_ipv6=host == "::",
        )
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise StartupError(
            f"Can't listen on {host}:{settings.port}: {reason}. See --host and --port."
        ) from None
    shown = "localhost" if host in ("", "0.0.0.0", "::") else f"[{host}]" if is_v6 else host
    return listener, f"{'https' if settings.ssl_certfile else 'http'}://{shown}:{listener.getsockname()[1]}"
