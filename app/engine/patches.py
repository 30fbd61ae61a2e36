"""Every place where we change vLLM from outside, or use a part of it that is private.

Python would let a patch whose target has been renamed pass in silence, and vLLM would carry on without
it. So each target is checked at start-up: those on modules and classes by `check_targets`, in the engine
host, and those on a live object as it is patched.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

from app.errors import StartupError

# Each is `module:attribute`. The comment names the code that relies on it.
TARGETS = (
    # set_front_end_count
    "vllm.engine.arg_utils:AsyncEngineArgs._api_process_count",
    "vllm.engine.arg_utils:AsyncEngineArgs._api_process_rank",
    # list_all_flags
    "vllm.utils.argparse_utils:FlexibleArgumentParser._search_keyword",
    # on_model_config
    "vllm.engine.arg_utils:EngineArgs.create_model_config",
    # import_in_engine_core
    "vllm.engine.arg_utils:AsyncEngineArgs.reasoning_parser_plugin",
    # startup_threads
    "vllm.v1.engine.utils:_configure_uniproc_startup_threads",
    # on_grammar_manager, and its caller, which adds to the manager's `backends` and replaces its `executor`
    "vllm.v1.core.sched.scheduler:Scheduler.__init__",
    "vllm.v1.structured_output:StructuredOutputManager._get_backend",
    "vllm.v1.structured_output:StructuredOutputManager.accept_tokens",
    # _on_schedule
    "vllm.v1.core.sched.scheduler:Scheduler.schedule",
    # on_compiled_grammar
    "vllm.v1.structured_output:StructuredOutputManager._create_grammar",
    # on_new_request, and its caller, which appends to the request's output
    "vllm.v1.request:Request.from_engine_core_request",
    "vllm.v1.request:Request.append_output_token_ids",
    # on_added_lora
    "vllm.v1.executor.abstract:Executor.add_lora",
    # allow_aborting_front_ends
    "vllm.v1.engine.core:EngineCore.abort_requests",
    # set_grammar and hide_grammars_in_logs
    "vllm.sampling_params:StructuredOutputsParams._backend",
    # add_stop_token
    "vllm.sampling_params:SamplingParams.__post_init__",
    # renderer_with_one_tokenizer
    "vllm.renderers.base:maybe_make_thread_pool",
    # prometheus_logger_with
    "vllm.v1.metrics.loggers:PrometheusStatLogger._gauge_cls",
    # process_items
    "vllm.multimodal.processing:BaseMultiModalProcessor._cached_apply_hf_processor",
    # take_over_messages
    "vllm.v1.engine.core_client:AsyncMPClient._ensure_output_queue_task",
)
# The CPU executor's sampler overrides this. A GPU server has no need to import it.
CPU_TARGETS = ("vllm.v1.worker.cpu.sampler:CPUSampler._sample_random",)
# The utility call that `allow_aborting_front_ends` adds.
ABORT_FRONT_END = "abort_front_end"


def check_targets(targets: tuple[str, ...]) -> None:
    """Raise `StartupError` unless the installed vLLM has each of these."""
    for target in targets:
        try:
            resolve_name(target)
        except (ImportError, AttributeError):
            raise _missing(target) from None


def _check_live(owner: Any, path: str) -> None:
    try:
        attrgetter(path)(owner)
    except AttributeError:
        raise _missing(f"{type(owner).__name__}.{path}") from None


def _missing(target: str) -> StartupError:
    return StartupError(f"This vLLM has no {target}, which Prefrontal needs. Install vllm==0.36.0.")


# In the engine host.


def set_front_end_count(engine_args: Any, count: int) -> None:
    """Tell vLLM how many front-ends will share the engine, as `vllm serve` does. It has no flag for it."""
    engine_args._api_process_count = count
    engine_args._api_process_rank = -1 if count > 1 else 0


def list_all_flags(parser_class: type[Any]) -> None:
    """Make vLLM's argument parser print every flag in its help, as it does for `--help=all`."""
    parser_class._search_keyword = "all"


def on_model_config(fit: Callable[[Any, Any], None]) -> None:
    """Call `fit` with the engine's arguments and the model's configuration, before the rest is made."""
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_model_config

    def create_and_fit(engine_args: Any) -> Any:
        model_config = create(engine_args)
        fit(engine_args, model_config)
        return model_config

    EngineArgs.create_model_config = create_and_fit


def import_in_engine_core(engine_args: Any, module: str) -> None:
    """Have the engine core import a module of ours. This is the only setting that makes it do so."""
    engine_args.reasoning_parser_plugin = module


def startup_threads(executor_class: type[Any]) -> AbstractContextManager[None]:
    """The limit on PyTorch's threads with which vLLM's launcher starts a single engine."""
    from vllm.v1.engine.utils import _configure_uniproc_startup_threads

    return _configure_uniproc_startup_threads(executor_class, local_engine_count=1)


# In the engine core.


def on_grammar_manager(install: Callable[[Any], Callable[[list[Any]], list[Any]] | None]) -> None:
    """Call `install` with the scheduler's `StructuredOutputManager`, once that is built.

    vLLM has no registry of grammar backends. The manager imports our module while it is being built, so
    `install` gets it from the scheduler, which is built next. It may return a function for `_on_schedule`.
    """
    from vllm.v1.core.sched.scheduler import Scheduler

    initialise = Scheduler.__init__

    def initialise_and_install(scheduler: Any, *arguments: Any, **options: Any) -> None:
        initialise(scheduler, *arguments, **options)
        for name in ("structured_output_manager.backends", "structured_output_manager.executor"):
            _check_live(scheduler, name)
        if choose := install(scheduler.structured_output_manager):
            _on_schedule(scheduler, choose)

    Scheduler.__init__ = initialise_and_install


def _on_schedule(scheduler: Any, choose: Callable[[list[Any]], list[Any]]) -> None:
    """Call `choose` with the running requests before each step. Those that it returns sit the step out."""
    from vllm.sampling_params import SamplingParams
    from vllm.v1.request import Request

    for name in ("running", "current_step"):
        _check_live(scheduler, name)
    _check_live(Request("sample", [0], SamplingParams(), None), "next_decode_eligible_step")
    schedule = scheduler.schedule

    def choose_and_schedule(*arguments: Any, **options: Any) -> Any:
        for request in choose(scheduler.running):
            # `schedule` begins by counting its step.
            step_after = scheduler.current_step + 2
            request.next_decode_eligible_step = max(request.next_decode_eligible_step, step_after)
        return schedule(*arguments, **options)

    scheduler.schedule = choose_and_schedule


def on_compiled_grammar(manager: Any, prepare: Callable[[Any, Any], None]) -> None:
    """Call `prepare` with each request and its grammar, in the thread that compiled it.

    If it raises, that request fails and no other.
    """
    create = manager._create_grammar

    def create_and_prepare(request: Any, backend: Any) -> Any:
        grammar = create(request, backend)
        prepare(request, grammar)
        return grammar

    manager._create_grammar = create_and_prepare


def on_new_request(prepare: Callable[[Any], None]) -> None:
    """Call `prepare` with each of the scheduler's requests as it is made, before its grammar is compiled.

    If it raises, that request fails and no other.
    """
    from vllm.sampling_params import SamplingParams
    from vllm.v1.request import Request

    sample = Request("sample", [0], SamplingParams(), None)
    for name in ("num_preemptions", "prefill_stats"):  # `prepare` sets these.
        _check_live(sample, name)
    create = Request.from_engine_core_request

    def create_and_prepare(*arguments: Any, **options: Any) -> Any:
        request = create(*arguments, **options)
        prepare(request)
        return request

    Request.from_engine_core_request = staticmethod(create_and_prepare)


def on_added_lora(check: Callable[[Any, int], None]) -> None:
    """Call `check` with the executor and the id of each adapter that its workers have loaded.

    If it raises, the front-end's call to load the adapter fails.
    """
    from vllm.v1.executor.abstract import Executor

    add = Executor.add_lora

    def add_and_check(executor: Any, adapter: Any) -> bool:
        was_added: bool = add(executor, adapter)
        check(executor, adapter.lora_int_id)
        return was_added

    Executor.add_lora = add_and_check


def allow_aborting_front_ends() -> None:
    """Add a utility call that aborts all of one front-end's sequences. Only that one knew their ids."""
    from vllm.v1.engine.core import EngineCore

    def abort_front_end(core: Any, index: int) -> None:
        requests = core.scheduler.requests.values()
        core.abort_requests([each.request_id for each in requests if each.client_index == index])

    setattr(EngineCore, ABORT_FRONT_END, abort_front_end)


def hide_grammars_in_logs() -> None:
    """Keep grammars out of the sampling parameters that vLLM logs when a step fails."""
    from vllm.sampling_params import StructuredOutputsParams

    StructuredOutputsParams.__repr__ = lambda _: "<a grammar>"


# In a worker. These are checked as they are used, because importing them takes all of vLLM's layers.


def lora_manager(worker: Any) -> Any:
    """The `LoRAModelManager` that holds a worker's adapters and its LoRA layers."""
    _check_live(worker, "model_runner.lora_manager._adapter_manager._get_lora_layer_weights")
    return worker.model_runner.lora_manager._adapter_manager


def lora_weights_for(manager: Any, adapter: Any, layer: str) -> Any:
    """The weights of `adapter` that the manager gives to a layer, under any name that it accepts, or None."""
    return manager._get_lora_layer_weights(adapter, layer)


# In a front-end.


def set_grammar(params: Any, grammar: str, backend: str) -> None:
    """Add a grammar to finished `SamplingParams`. Only vLLM's own check of it would name its backend."""
    from vllm.sampling_params import StructuredOutputsParams

    params.structured_outputs = StructuredOutputsParams(grammar=grammar)
    params.structured_outputs._backend = backend


def add_stop_token(params: Any, token: int) -> None:
    """Add a stop token to finished `SamplingParams`. Only `__post_init__` derives the scheduler's set."""
    params.stop_token_ids = [*(params.stop_token_ids or ()), token]
    params.__post_init__()


def renderer_with_one_tokenizer(config: Any) -> Any:
    """vLLM's renderer, without the pool of tokenizers that it makes for calls that truncate or pad."""
    from vllm.renderers import base, renderer_from_config

    make_pool = base.maybe_make_thread_pool
    base.maybe_make_thread_pool = lambda tokenizer, copies: tokenizer
    try:
        return renderer_from_config(config)
    finally:
        base.maybe_make_thread_pool = make_pool


def prometheus_logger_with(gauge: type[Any]) -> type[Any]:
    """vLLM's Prometheus logger, with `gauge` as the class of all its gauges."""
    from vllm.v1.metrics.loggers import PrometheusStatLogger

    return type("StatLogger", (PrometheusStatLogger,), {"_gauge_cls": gauge})


def process_items(processor: Any, inputs: Any, timing: Any) -> Any:
    """Run the first half of a multimodal processor's `apply`, which makes the tensors without a prompt."""
    return processor._cached_apply_hf_processor(inputs, timing)


def take_over_messages(
    client: Any, *, receive: Callable[..., Any], send: Callable[..., Any], queue: object
) -> None:
    """Start the client's task that reads the engine, with these in place of its own parts."""
    replacements = {
        "resources.output_socket.recv_multipart": receive,
        "input_socket.send_multipart": send,
        "outputs_queue": queue,
    }
    for path, replacement in replacements.items():
        _check_live(client, path)
        owner, _, name = path.rpartition(".")
        setattr(attrgetter(owner)(client) if owner else client, name, replacement)
    client._ensure_output_queue_task()
