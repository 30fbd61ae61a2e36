"""Connects a front-end to each new start of the engine."""

from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.executor import Executor

from app.engine.client.checkpoint import Checkpoint
from app.engine.client.engine import Engine
from app.engine.client.inputs import Inputs
from app.engine.client.pooling_inputs import PoolingInputs
from app.engine.client.stats import Stats
from app.engine.mode import EngineMode


class Connector:
    def __init__(
        self, checkpoint: Checkpoint, pieces: Sequence[bytes], index: int, count: int, mode: EngineMode
    ) -> None:
        self._checkpoint = checkpoint
        self._pieces = pieces
        self._index = index
        self._count = count
        self._mode = mode
        self._stats: Stats | None = None

    def connect(self, config: VllmConfig, addresses: dict[str, Any]) -> Engine:
        """Blocks until the engine has said what it settled on, such as the context length that fits."""
        client = EngineCoreClient.make_async_mp_client(
            config, Executor.get_class(config), True, addresses, self._count, self._index
        )
        self._stats = self._stats or Stats(config, client.engine_ranks_managed, self._count)
        inputs_class = PoolingInputs if self._checkpoint.pooling else Inputs
        inputs = inputs_class(config, self._checkpoint, self._pieces)
        return Engine(client, self._checkpoint, inputs, self._stats, self._mode)
