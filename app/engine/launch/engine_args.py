"""Turns the engine's flags into vLLM's configuration, with vLLM's own parser."""

from argparse import ArgumentParser, Namespace
from typing import NoReturn, cast

from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from pydantic import ValidationError
from vllm.config import ModelConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from app.engine import patches
from app.engine.constraints import install_grammar_backend
from app.engine.device import DeviceError, describe_device, fit_to_device
from app.engine.model_support import check_model
from app.engine.processor_registry import LOGITS_HOOK, PROCESSORS_KEY, Processors
from app.errors import StartupError, one_line
from app.settings import Settings

# These number their positions from after the padding token's id, so the last rows of their table are spare.
_OFFSET_POSITIONS = frozenset({"camembert", "roberta", "xlm-roberta"})


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message}. See prefrontal serve --help.")


class _FittedArgs(AsyncEngineArgs):
    """vLLM's arguments, which are fitted to the model as soon as its configuration has been read."""

    def create_model_config(self) -> ModelConfig:
        model = super().create_model_config()
        check_model(model)
        _fit_to_pooling(self, model)
        return model


def engine_help() -> str:
    parser = AsyncEngineArgs.add_cli_args(_Parser(prog="prefrontal serve MODEL"))
    return ArgumentParser.format_help(parser)  # vLLM's own would list only the groups of flags.


def engine_arguments(settings: Settings, flags: list[str]) -> Namespace:
    """Parse the engine's flags, fit them to the device, and add our plug-ins. Raises `StartupError`."""
    try:
        return _fitted_arguments(settings, flags)
    except (DeviceError, ValueError) as error:
        raise StartupError(str(error)) from error


def _fitted_arguments(settings: Settings, flags: list[str]) -> Namespace:
    describe_device(settings.device)  # Without a device, vLLM can't even list its flags.
    patches.check_vllm()
    parser = AsyncEngineArgs.add_cli_args(_Parser())
    parser.add_argument("model_tag", nargs="?", default=settings.model)
    args = parser.parse_args(flags)
    if args.model_tag is None:
        raise StartupError("Name a model: prefrontal serve MODEL")
    if settings.lora_modules and not args.enable_lora:
        raise StartupError("--lora-modules needs --enable-lora.")
    args.model = args.model_tag
    # Offline, vLLM would name the model after its folder in the cache.
    args.served_model_name = settings.served_model_name or [args.model]
    fit_to_device(args)
    Processors(settings.logits_processor).configure(args)
    install_grammar_backend(args)
    return args


def engine_config(args: Namespace, front_ends: int) -> VllmConfig:
    """vLLM's configuration for these arguments. It reads the model's, which may take a download."""
    try:
        engine_args = _FittedArgs.from_cli_args(args)
        patches.set_front_end_count(engine_args, front_ends)
        config = engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    except Exception as error:
        raise StartupError(_explain(args.model, error)) from error
    if config.model_config.runner_type not in ("generate", "pooling"):
        raise StartupError(f"{args.model} is not a model that generates text or pools it.")
    return config


def fit_to_model(args: Namespace) -> None:
    """Fit the arguments to the model, for vLLM's headless launcher, which makes its configuration itself."""
    model = AsyncEngineArgs.from_cli_args(args).create_model_config()
    check_model(model)
    _fit_to_pooling(cast(AsyncEngineArgs, args), model)  # They have the same fields.


def _explain(model: str, error: BaseException) -> str:
    if _is_missing_model(error):
        return (
            f"The model {model!r} is not a folder with a config.json here, and the Hugging Face Hub did not "
            "supply it. Check the name and the network, and HF_TOKEN if it is private or gated."
        )
    reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
    return f"Can't load {model!r}: {one_line(reason)}"


def _is_missing_model(error: BaseException) -> bool:
    if "Invalid repository ID or local directory" in str(error):
        return True
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, HfHubHTTPError | HFValidationError | LocalEntryNotFoundError):
            return True
        cause = cause.__cause__ or cause.__context__
    return False


def _fit_to_pooling(args: AsyncEngineArgs, model: ModelConfig) -> None:
    """Fit the arguments to a pooling model, once vLLM has read the model's configuration."""
    if model.runner_type != "pooling":
        return
    _refuse_unserved(args, model)
    # vLLM's workers refuse to start with a logits processor, and ours was added for every model.
    args.logits_processors = model.logits_processors = None
    _leave_out_spare_positions(args, model)

    # Most poolers raise if a step holds only a part of a prompt. vLLM lets each of these flags cause that.
    is_on_cpu = describe_device("auto").fallback
    if is_on_cpu or not model.is_prefix_caching_supported:
        args.enable_prefix_caching = False
    if is_on_cpu or not model.is_chunked_prefill_supported:
        args.enable_chunked_prefill = False
        args.long_prefill_token_threshold = 0
    if is_on_cpu:
        args.max_num_batched_tokens = max(args.max_num_batched_tokens or 0, model.max_model_len)


def _refuse_unserved(args: AsyncEngineArgs, model: ModelConfig) -> None:
    pooler = model.pooler_config
    assert pooler
    has_processors = PROCESSORS_KEY in args.additional_config or set(model.logits_processors or ()) - {
        LOGITS_HOOK
    }
    unserved = {
        "--return-sampling-mask": args.return_sampling_mask,
        "A logits processor": has_processors,
        "enable_chunked_processing in --pooler-config": pooler.enable_chunked_processing,
        "max_embed_len in --pooler-config": pooler.max_embed_len,
        # Its pairs are written by code in its class, which only a worker loads.
        "The architecture JinaVLForRanking": model.architecture == "JinaVLForRanking",
    }
    for what, is_given in unserved.items():
        if is_given:
            raise StartupError(f"{what} is not supported for a pooling model.")


def _leave_out_spare_positions(args: AsyncEngineArgs, model: ModelConfig) -> None:
    """Shorten the context to the positions that the model can use.

    vLLM may take the whole table for the context, and then a prompt that fills it kills the engine.
    """
    config = model.hf_config
    is_absolute = getattr(config, "position_embedding_type", "absolute") == "absolute"
    if config.model_type in _OFFSET_POSITIONS and is_absolute:
        positions = config.max_position_embeddings - config.pad_token_id - 1
        args.max_model_len = model.max_model_len = min(model.max_model_len, positions)
