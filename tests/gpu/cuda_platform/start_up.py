"""A launch on vLLM's CUDA platform, with the stub engine in the place of the engine and its workers."""

import copy
import pickle
from contextlib import contextmanager
from unittest import mock

from vllm.config import ParallelConfig
from vllm.utils.system_utils import get_mp_context
from vllm.v1.engine.core_client import AsyncMPClient, EngineCoreClient

from app.cli.flags import parse_serve_flags
from app.engine.client.checkpoint import Checkpoint
from app.engine.device import describe_device
from app.engine.launch.engine_args import engine_arguments, engine_config
from app.engine.launch.engine_host import _packed
from tests.support import local_server


def start(words, requests):
    """`words` are those of `prefrontal serve`, and each request is a path and a body.

    Returns facts of the configuration, the text of each reply, and facts of what the engine received.
    """
    settings, flags = parse_serve_flags(words)
    config = pickle.loads(_packed(engine_config(engine_arguments(settings, flags), 1)))
    checkpoint = Checkpoint(config, settings, describe_device(settings.device))
    with _front_end(config, checkpoint) as server:
        replies = [server.http.post(path, json=body).raise_for_status().text for path, body in requests]
        return _configuration(config, checkpoint), replies, list(map(_request, server.core.stub.received))


@contextmanager
def _front_end(config, checkpoint):
    # The client would wait for each data-parallel engine, and the stub is only one.
    one_engine = copy.copy(config)
    one_engine.parallel_config = ParallelConfig()
    with (
        mock.patch.multiple(local_server, _config=lambda *_: config, _checkpoint=lambda *_: checkpoint),
        mock.patch.object(
            EngineCoreClient,
            "make_async_mp_client",
            lambda _, *others: AsyncMPClient(one_engine, *others),
        ),
        local_server.LocalServer(model=checkpoint.source) as server,
    ):
        yield server


def _configuration(config, checkpoint):
    parallel, speculation = config.parallel_config, config.speculative_config
    return {
        "device": checkpoint.device,
        "start_method": get_mp_context().get_start_method(),
        "worker": parallel.worker_cls,
        "parallel": (
            parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
            parallel.data_parallel_size,
        ),
        "async_scheduling": config.scheduler_config.async_scheduling,
        "cuda_graphs": config.compilation_config.cudagraph_mode.name,
        "prefix_caching": config.cache_config.enable_prefix_caching,
        "speculation": speculation and (speculation.method, speculation.num_speculative_tokens),
        "logits_processors": config.model_config.logits_processors,
        "engine_plug_in": config.structured_outputs_config.reasoning_parser_plugin,
    }


def _request(received):
    params = received.sampling_params
    return {
        "extra_args": set((params and params.extra_args) or ()),
        "has_grammar": bool(params and params.structured_outputs),
        "adapter": received.lora_request and received.lora_request.lora_name,
        "media": [feature.modality for feature in received.mm_features or () if feature.data],
        "pooling_task": received.pooling_params and received.pooling_params.task,
    }
