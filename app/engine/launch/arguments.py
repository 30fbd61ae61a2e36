"""From flags to vLLM's configuration, by vLLM's own parser."""

from argparse import Namespace
from typing import NoReturn

from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from pydantic import ValidationError
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from app.engine import grammar, patches
from app.engine.device import DeviceError, describe_device, fit_to_device
from app.engine.launch.pooling_arguments import fit_to_pooling
from app.engine.processor_registry import Processors
from app.errors import StartupError, one_line
from app.settings import Settings


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message}. See prefrontal serve --help.")


def engine_help() -> str:
    parser = AsyncEngineArgs.add_cli_args(_Parser(prog="prefrontal serve MODEL"))
    patches.list_all_flags(_Parser)
    return parser.format_help()


def engine_arguments(settings: Settings, flags: list[str]) -> Namespace:
    try:
        return _fitted_arguments(settings, flags)
    except (DeviceError, ValueError) as error:
        raise StartupError(str(error)) from error


def _fitted_arguments(settings: Settings, flags: list[str]) -> Namespace:
    device = describe_device(settings.device)  # Without a device, vLLM can't even list its flags.
    patches.check_targets(patches.TARGETS)
    if device.fallback:
        patches.check_targets(patches.CPU_TARGETS)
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
    grammar.configure(args)
    patches.on_model_config(fit_to_pooling)
    return args


def engine_config(args: Namespace, front_ends: int) -> VllmConfig:
    try:
        engine_args = AsyncEngineArgs.from_cli_args(args)
        patches.set_front_end_count(engine_args, front_ends)
        config = engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    except Exception as error:
        raise StartupError(_explain(args.model, error)) from error
    if config.model_config.runner_type not in ("generate", "pooling"):
        raise StartupError(f"{args.model} is not a model that generates text or pools it.")
    return config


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
