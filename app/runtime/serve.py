"""The main process: it opens the port and supervises the engine. A lone front-end runs in it too."""

import contextlib
import multiprocessing
import os
import resource
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import threading
from pathlib import Path
from typing import NoReturn

from app.engine.device import allow_cpu_fallback
from app.engine.mode import EngineMode
from app.errors import StartupError
from app.keys import Keys, load_keys
from app.logs import configure_logs, logger
from app.runtime.listener import listening
from app.settings import Settings
from parsers.family_registry import check_parser_names


def serve(settings: Settings, engine_flags: list[str]) -> NoReturn:
    configure_logs(settings.log_tracebacks)
    try:
        check_parser_names(settings.reasoning_parser, settings.tool_call_parser)
    except LookupError as error:
        raise StartupError(error.args[0]) from None
    allow_cpu_fallback(settings.device)
    # Each stream is an open file, and the usual soft limit is 1,024.
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    with contextlib.ExitStack() as cleanup:
        # prometheus_client reads this on import, so what uses it is imported only below.
        os.environ.pop("PROMETHEUS_MULTIPROC_DIR", None)
        if settings.api_server_count > 1:
            folder = tempfile.TemporaryDirectory(prefix="prefrontal-metrics-", ignore_cleanup_errors=True)
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = cleanup.enter_context(folder)
        if settings.headless:
            failure = _run_headless(settings, engine_flags)
        else:
            keys = load_keys(settings)
            listener, url = cleanup.enter_context(listening(settings))
            failure = _run_front_ends(settings, engine_flags, keys, listener, url)
    if failure:
        print(f"prefrontal: {failure}", file=sys.stderr)
    sys.stderr.flush()
    # A thread may be deep in an import or a tokenizer, and nothing of it is worth waiting for.
    os._exit(1 if failure else 0)


def _run_front_ends(
    settings: Settings, engine_flags: list[str], keys: Keys, listener: socket.socket, url: str
) -> str | None:
    """Returns why the server failed, if it did."""
    logger.info("Listening on %s; loading the model", f"unix:{settings.uds}" if settings.uds else url)

    from app.engine.launch.supervisor import Supervisor
    from app.generation.admission import Ledger
    from app.runtime.front_end_processes import FrontEndProcesses
    from app.runtime.shared import Drain, Shared

    count = settings.api_server_count
    # It is made when the first adapter is loaded.
    adapters_folder = Path(tempfile.gettempdir(), f"prefrontal-adapters-{secrets.token_hex(16)}")
    # Beside several front-ends the main process has a column of its own, in which it marks the drain.
    ledger = Ledger(count if count == 1 else count + 1, len(keys))
    drain = Drain(settings.shutdown_timeout)
    shared = Shared(settings, keys, listener, url, ledger, EngineMode(count), drain, adapters_folder)
    supervisor_ends, front_end_ends = zip(*(multiprocessing.Pipe() for _ in range(count)), strict=True)
    if count == 1:
        from app.runtime.frontend import FrontEnd

        run = FrontEnd(shared, 0, front_end_ends[0], []).run
    else:
        run = FrontEndProcesses(shared, front_end_ends).run
    supervisor = Supervisor(settings, engine_flags, list(supervisor_ends), drain.end)
    supervisor.start()
    try:
        run()
    except StartupError as error:
        return supervisor.failure or str(error)
    else:
        return supervisor.failure
    finally:
        supervisor.stop()
        shutil.rmtree(adapters_folder, ignore_errors=True)


def _run_headless(settings: Settings, engine_flags: list[str]) -> str | None:
    from app.engine.launch.supervisor import Supervisor

    done = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: done.set())
    supervisor = Supervisor(settings, engine_flags, [], done.set)
    supervisor.start()
    done.wait()
    supervisor.stop()
    return supervisor.failure
