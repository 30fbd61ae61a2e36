"""The process that launches vLLM's engines and watches them. Each start of the engine gets a new one."""

import gc
import os
import signal
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

from app.errors import StartupError
from app.logs import configure_logs, logger
from app.settings import Settings


def run_host(settings: Settings, flags: list[str], group: int, supervisor: Connection) -> None:
    os.setpgid(0, group)
    configure_logs(settings.log_tracebacks)
    try:
        (_run_headless if settings.headless else _run_engines)(settings, flags, supervisor)
    except Exception as error:
        if settings.log_tracebacks:
            logger.exception("The engine failed")
        cause = "" if isinstance(error, StartupError) else "The engine did not start: "
        supervisor.send(("failed", cause + " ".join(str(error).split())))


def _run_engines(settings: Settings, flags: list[str], supervisor: Connection) -> None:
    gc.disable()  # Imports make millions of lasting objects, and collections would only slow them.
    from vllm.transformers_utils.config import maybe_register_config_serialize_by_value
    from vllm.v1.engine.utils import bind_engine_zmq_listeners, launch_core_engines
    from vllm.v1.executor import Executor

    from app.engine.arguments import engine_arguments, engine_config

    gc.freeze()
    gc.enable()
    count = settings.api_server_count
    args = engine_arguments(settings, flags)
    config = engine_config(args, count)
    maybe_register_config_serialize_by_value()
    supervisor.send(("configured", [_packed(config)] * count))
    logger.info("Starting the engine for %s", args.model)

    listeners = bind_engine_zmq_listeners(config, count)
    with launch_core_engines(config, Executor.get_class(config), True, listeners.addresses) as launch:
        pass  # Leaving the block waits until every engine has loaded the model.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    stats_address = launch.coordinator and launch.coordinator.get_stats_publish_address()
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
    supervisor.send(("ready", [_packed(each) for each in addresses]))
    try:
        if launch.engine_manager is None:
            signal.pause()  # Every engine is on another node, and the front-ends' probes watch those.
        else:
            launch.engine_manager.monitor_engine_liveness()
            supervisor.send(("failed", "The engine exited."))  # This process takes a second to follow.
    except KeyboardInterrupt:
        for part in filter(None, (launch.engine_manager, launch.coordinator)):
            part.shutdown()


def _run_headless(settings: Settings, flags: list[str], supervisor: Connection) -> None:
    from vllm.entrypoints.cli.serve import run_headless

    from app.engine.arguments import engine_arguments

    args = engine_arguments(settings, flags)
    args.api_server_count, args.headless_client_handshake_address = 0, None
    logger.info("Starting headless engines for %s", args.model)
    run_headless(args)


def _packed(value: Any) -> bytes:
    """The supervisor passes these on unread, so it needs no vLLM. This pickler can carry sockets."""
    return bytes(ForkingPickler.dumps(value))
