"""The real engine on the CPU executor, in a process of its own because vLLM picks its platform once."""

import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context

import torch

from app.engine.constraints import install_grammar_backend, limit_thinking
from app.engine.device import allow_cpu_fallback, fit_to_device
from app.engine.processor_registry import Processors
from tests.support.processors import FAILURE_TOKEN, SPECS
from tests.support.templates import SMOLLM2

PREFILL_CHUNK = 32
CACHED_TOKENS = 256


def in_engine(function, *args):
    """Call a function of this module where the engine lives. All tests share one engine."""
    return _process().submit(function, *args).result(timeout=300)


def stop_engine():
    _process().shutdown()
    _process.cache_clear()


@cache
def _process():
    return ProcessPoolExecutor(1, get_context("spawn"), initializer=_prepare)


def _prepare():
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    torch.set_num_threads(1)  # Steadier on a busy machine.
    allow_cpu_fallback("cpu")


@cache
def _engine():
    from vllm import EngineArgs, LLMEngine

    args = EngineArgs(
        model=SMOLLM2,
        max_model_len=192,
        max_num_batched_tokens=PREFILL_CHUNK,
        max_num_seqs=8,
        block_size=16,
        num_gpu_blocks_override=CACHED_TOKENS // 16 + 1,
    )
    fit_to_device(args)
    Processors(SPECS).configure(args)
    install_grammar_backend(args)
    return LLMEngine.from_engine_args(args)


def fitted(flags):
    from vllm import EngineArgs

    args = EngineArgs(model=SMOLLM2, **flags)
    fit_to_device(args)
    return args.dtype, args.max_num_seqs, args.max_num_batched_tokens


def caches_prefixes(model):
    from vllm import EngineArgs

    args = EngineArgs(model=model, skip_tokenizer_init=True)
    fit_to_device(args)
    return args.create_engine_config().cache_config.enable_prefix_caching


def generate(requests):
    """Run (prompt ids, sampling options) pairs together, and describe each result as plain data."""
    engine = _engine()
    for index, (prompt, options) in enumerate(requests):
        engine.add_request(str(index), {"prompt_token_ids": prompt}, _params(str(index), **options))
    results = {}
    while engine.has_unfinished_requests():
        results.update({output.request_id: _plain(output) for output in engine.step() if output.finished})
    return [results[str(index)] for index in range(len(requests))]


def processor_seconds():
    return _engine().collective_rpc("take_processor_seconds")[0]


def _params(request_id, regex=None, thinking=None, processors=(), **options):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    grammar = StructuredOutputsParams(regex=regex) if regex else None
    if processors:
        options["stop_token_ids"] = [*options.get("stop_token_ids", ()), FAILURE_TOKEN]
    params = SamplingParams(**{"temperature": 0, "structured_outputs": grammar, **options})
    if thinking:
        limit_thinking(params, thinking)
    Processors.attach(params, Processors(SPECS).choose(processors), request_id, FAILURE_TOKEN)
    return params


def _plain(output):
    choice = output.outputs[0]
    return {
        "ids": list(choice.token_ids),
        "text": choice.text,
        "finish_reason": choice.finish_reason,
        "stop_reason": choice.stop_reason,
        "logprobs": _rows(choice.logprobs),
        "prompt_logprobs": _rows(output.prompt_logprobs),
        "cached": output.num_cached_tokens,
        "preemptions": output.metrics.num_preemptions,
    }


def _rows(rows):
    return rows and [row and {token: (e.logprob, e.rank) for token, e in row.items()} for row in rows]
