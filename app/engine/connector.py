"""Connects a front-end to each new start of the engine."""

from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.executor import Executor

from app.engine.checkpoint import Checkpoint
from app.engine.client import Engine
from app.engine.inputs import Inputs
from app.engine.stats import Stats


class Connector:
    def __init__(self, checkpoint: Checkpoint, pieces: Sequence[bytes], index: int, count: int) -> None:
        self._checkpoint = checkpoint
        self._pieces = pieces
        self._index = index
        self._count = count
        self._stats: Stats | None = None

    def connect(self, config: VllmConfig, addresses: dict[str, Any]) -> Engine:
        """Blocks until the engine has said what it settled on, such as the context length that fits."""
        client = EngineCoreClient.make_async_mp_client(
            config, Executor.get_class(config), True, addresses, self._count, self._index
        )
        self._stats = self._stats or Stats(config, client.engine_ranks_managed, self._count)
        return Engine(client, self._checkpoint, Inputs(config, self._checkpoint, self._pieces), self._stats)
