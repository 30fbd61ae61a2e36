"""Turns our request into vLLM's for a pooling model, and refuses whatever would bring the engine down."""

from collections.abc import Sequence

import numpy as np
from vllm.exceptions import VLLMValidationError
from vllm.pooling_params import PoolingParams
from vllm.v1.engine import EngineCoreRequest

from app.engine.client.inputs import Inputs
from app.engine.client.lora import lora_request
from app.engine.pooling import ModelTask, Pooling
from app.engine.request import EngineRequest, Snapshot
from app.errors import ApiError, StartupError, engine_lost


class PoolingInputs(Inputs):
    """A task that the model lacks kills the engine, so no request names one. All get the engine's own."""

    _task: ModelTask

    def choose_task(self, supported: Sequence[str]) -> ModelTask:
        """Comes before any request, with what the engine's workers say that they can do."""
        model = self._processor.model_config
        # A model that has this combined task can also embed, which vLLM would rank lower.
        single = tuple(task for task in supported if task != "embed&token_classify")
        try:
            task = model.get_pooling_task(single)
        except RuntimeError as error:
            raise StartupError(f"--pooler-config: {error}") from None
        if task not in ("embed", "classify"):
            raise StartupError(f"{model.model} has the task {task}. Only embed and classify are served.")
        self._task = task
        return task

    def core_requests(
        self, request: EngineRequest, ids: Sequence[str], first_index: int = 0
    ) -> list[EngineCoreRequest]:
        (sequence_id,) = ids
        tokens = np.frombuffer(request.prompt, np.int32)
        # Unlike a prompt that gets a reply, this one may fill the context.
        if not 0 < len(tokens) <= self._max_model_len or tokens.max() >= self._checkpoint.vocab_size:
            raise ApiError("An input is empty, too long, or has a token that the model lacks.")
        if request.lora:
            request.lora.check_files()
        core_request = EngineCoreRequest(
            request_id=sequence_id,
            prompt_token_ids=tokens,
            mm_features=None,
            sampling_params=None,
            pooling_params=self._pooling_params(request.pooling or Pooling()),
            arrival_time=request.arrival,
            lora_request=lora_request(request.lora) if request.lora else None,
            cache_salt=request.cache_salt,
            data_parallel_rank=request.data_parallel_rank,
            priority=request.sampling.priority,
            trace_headers=request.trace_headers,
        )
        return [core_request]

    def resumed_request(self, snapshot: Snapshot) -> EngineCoreRequest:
        """An unfinished sequence has no output, so it begins again."""
        if len(snapshot.request.prompt) > self._max_model_len:
            raise engine_lost()  # Under --max-model-len auto, a new start may fit less than the last.
        (core_request,) = self.core_requests(snapshot.request, [snapshot.id])
        return core_request

    def _pooling_params(self, pooling: Pooling) -> PoolingParams:
        params = PoolingParams(
            task=self._task, dimensions=pooling.dimensions, use_activation=pooling.use_activation
        )
        if pooling.second_segment:
            params.extra_kwargs = {"compressed_token_type_ids": pooling.second_segment}
        try:
            params.verify(self._processor.model_config)  # This also fills in the model's defaults.
        except VLLMValidationError as error:
            raise ApiError(str(error.args[0])[:500], param="dimensions") from None
        return params
