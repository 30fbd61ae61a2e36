"""The process that reads vLLM's flags, and then runs the only engine or launches and watches several.

Each launch of the engine gets a new one.
"""

import contextlib
import gc
import signal
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

from app.engine.device import keep_device, settled_device
from app.engine.launch.pipe_messages import ENGINE_EXITED, Death, HostReport, Stage
from app.errors import StartupError, one_line
from app.heap import trim_heap
from app.logs import configure_logs, logger
from app.settings import Settings


def run_host(settings: Settings, flags: list[str], supervisor: Connection) -> None:
    """Run one launch of the engine, and report each of its stages to the supervisor."""
    configure_logs(settings.log_tracebacks)
    with _reporting_failure(settings, supervisor):
        if settings.headless:
            _run_headless(settings, flags)
        else:
            _run_engines(settings, flags, supervisor)


@contextlib.contextmanager
def _reporting_failure(settings: Settings, supervisor: Connection) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if settings.log_tracebacks:
            logger.exception("The engine failed")
        reason = one_line(error)
        if not isinstance(error, StartupError):
            reason = f"The engine did not start: {reason}"
        supervisor.send(HostReport(Stage.DOWN, reason=reason))


def _run_engines(settings: Settings, flags: list[str], supervisor: Connection) -> None:
    gc.disable()  # Imports make millions of lasting objects, and collections would only slow them.
    from vllm.transformers_utils.config import maybe_register_config_serialize_by_value
    from vllm.v1.engine.utils import bind_engine_zmq_listeners

    from app.engine.launch.engine_args import engine_arguments, engine_config
    from app.engine.launch.lone_engine import can_run_here

    count = settings.api_server_count
    args = engine_arguments(settings, flags)
    config = engine_config(args, count)
    gc.freeze()
    gc.enable()
    maybe_register_config_serialize_by_value()
    device = settled_device(settings.device)
    keep_device(device)
    supervisor.send(HostReport(Stage.CONFIGURED, (_packed(config),) * count, device=device))
    logger.info("Starting the engine for %s", args.model)

    listeners = bind_engine_zmq_listeners(config, count)
    if can_run_here(config):
        _run_here(settings, config, listeners, supervisor)
    else:
        _run_as_children(config, listeners, supervisor)


def _run_here(settings: Settings, config: Any, listeners: Any, supervisor: Connection) -> None:
    from app.engine.launch.lone_engine import LoneEngine

    engine = LoneEngine(config, listeners.addresses)
    is_loaded = threading.Event()

    def report_when_loaded() -> None:
        with _reporting_failure(settings, supervisor):
            engine.await_loading()
            is_loaded.set()
            supervisor.send(_ready_report(listeners, stats_address=None))
            trim_heap()

    threading.Thread(target=report_when_loaded, name="handshake", daemon=True).start()
    try:
        engine.run()
    except Exception:
        if not is_loaded.is_set():
            raise
        supervisor.send(HostReport(Stage.DOWN, reason=ENGINE_EXITED))  # vLLM has logged why.


def _run_as_children(config: Any, listeners: Any, supervisor: Connection) -> None:
    from vllm.v1.engine.utils import launch_core_engines
    from vllm.v1.executor import Executor

    with launch_core_engines(config, Executor.get_class(config), True, listeners.addresses) as launch:
        pass  # Leaving the block waits until every engine has loaded the model.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    stats_address = launch.addresses.frontend_stats_publish_address
    supervisor.send(_ready_report(listeners, stats_address))
    _watch(launch, supervisor)


def _ready_report(listeners: Any, stats_address: str | None) -> HostReport:
    addresses = [
        {
            "input_address": inputs.address,
            "input_listener": inputs.socket,
            "output_address": outputs.address,
            "output_listener": outputs.socket,
            "stats_update_address": stats_address,
        }
        for inputs, outputs in zip(listeners.inputs, listeners.outputs, strict=True)
    ]
    return HostReport(Stage.READY, tuple(map(_packed, addresses)))


def _watch(launch: Any, supervisor: Connection) -> None:
    """Wait until an engine has exited, or until SIGTERM has come and all have been stopped."""
    try:
        if launch.engine_manager is None:
            signal.pause()  # Every engine is on another node, and the front-ends' heartbeats watch those.
        else:
            launch.engine_manager.monitor_engine_liveness()
            # The supervisor would see this process exit, but that takes another second.
            death = _death(launch.engine_manager)
            supervisor.send(HostReport(Stage.DOWN, reason=ENGINE_EXITED, death=death))
    except KeyboardInterrupt:
        for part in filter(None, (launch.engine_manager, launch.coordinator)):
            part.shutdown()


def _death(manager: Any) -> Death:
    from vllm.v1.engine.utils import CoreEngineProcManager

    if not isinstance(manager, CoreEngineProcManager):  # Ray's actors have no exit status.
        return Death.FAILED
    # If it exited cleanly, none is named as failed.
    return Death.of_exit(manager.finished_procs().get(manager.failed_proc_name or "", 0))


def _run_headless(settings: Settings, flags: list[str]) -> None:
    from vllm.entrypoints.cli.serve import run_headless

    from app.engine.launch.engine_args import engine_arguments, fit_to_model

    args = engine_arguments(settings, flags)
    fit_to_model(args)
    args.api_server_count, args.headless_client_handshake_address = 0, None
    keep_device(settled_device(settings.device))
    logger.info("Starting headless engines for %s", args.model)
    run_headless(args)


def _packed(value: Any) -> bytes:
    """Pickle `value` for another process. Unlike the ordinary pickler, this one can carry a socket."""
    return bytes(ForkingPickler.dumps(value))
