"""Runs a server's only engine in the host's own process.

vLLM's launcher would spawn a process for it, which would import vLLM once more while the host sat idle with
its own copy. Without that process a server needs 0.6 GB less, and a launch takes 9 s less CPU time.

The host is itself spawned for each launch, so the engine still has a fresh interpreter that has not
initialised CUDA, and nothing is forked. That interpreter has made the configuration too, as it has wherever
vLLM's `LLM` class runs an engine. Workers, if there are several, are started by the engine in vLLM's way.
"""

import multiprocessing
import os

import torch
import zmq
from vllm import envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.utils import numa_utils
from vllm.utils.network_utils import get_open_zmq_ipc_path
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.engine.utils import CoreEngine, CoreEngineLaunch, EngineZmqAddresses, wait_for_engine_startup
from vllm.v1.executor import Executor

from app.engine import patches


def can_run_here(config: VllmConfig) -> bool:
    """Whether vLLM's launcher would do no more than start one ordinary process on this node."""
    if os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") == "1":  # The operator asks for that process.
        return False
    return _is_one_local_engine(config) and not _needs_new_process(config)


def _is_one_local_engine(config: VllmConfig) -> bool:
    parallel = config.parallel_config
    if parallel.use_ray or parallel.data_parallel_backend == "ray" or parallel.enable_elastic_ep:
        return False
    if parallel.local_engines_only or config.needs_dp_coordinator:
        return False
    return parallel.data_parallel_size == parallel.data_parallel_size_local == 1


def _needs_new_process(config: VllmConfig) -> bool:
    """Whether a setting takes effect only as a process starts, or before it first uses its device."""
    # Our CPU platform needs no such setting. Some of vLLM's set variables such as LD_PRELOAD for a child.
    has_no_device = current_platform.is_out_of_tree() and current_platform.device_type == "cpu"
    if not current_platform.is_cuda() and not has_no_device:
        return True
    if torch.cuda.is_initialized() or envs.VLLM_ENABLE_CUDA_COMPATIBILITY:  # The latter sets LD_LIBRARY_PATH.
        return True
    with numa_utils.configure_subprocess(config, local_rank=0, dp_local_rank=0, process_kind="EngineCore"):
        # vLLM has now settled whether the engine is to be started through `numactl`.
        return bool(config.parallel_config.numa_bind)


class LoneEngine:
    """vLLM's engine core, run in this process.

    It takes the main thread, for its signals. So another thread must be in `await_loading`.
    """

    def __init__(self, config: VllmConfig, addresses: EngineZmqAddresses) -> None:
        self._config = config
        self._addresses = addresses
        self._handshake_address = get_open_zmq_ipc_path()

    def run(self) -> None:
        """Run the engine. It ends by raising what the engine fails with, or `SystemExit` on SIGTERM."""
        multiprocessing.current_process().name = "EngineCore"  # For vLLM's log lines.
        executor_class = Executor.get_class(self._config)
        with patches.startup_threads(executor_class):
            EngineCoreProc.run_engine_core(
                vllm_config=self._config,
                local_client=True,
                handshake_address=self._handshake_address,
                executor_class=executor_class,
                collect_stats=True,
            )

    def await_loading(self) -> None:
        """Tell the engine where the front-ends are, and return when it has loaded the model."""
        config = self._config
        with zmq.Context() as context, context.socket(zmq.ROUTER) as handshake:
            handshake.bind(self._handshake_address)
            wait_for_engine_startup(
                handshake,
                core_engines=[CoreEngine(index=0, local=True)],
                parallel_config=config.parallel_config,
                coordinated_dp=False,
                cache_config=config.cache_config,
                launch=CoreEngineLaunch(None, None, self._addresses, None),
            )
