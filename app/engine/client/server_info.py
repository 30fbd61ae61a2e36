"""The engine's configuration in the form of vLLM's `/server_info`, with nothing that could be a secret.

vLLM dumps it all, with the Hugging Face token, the extra settings of connectors and loaders, and the
environment. Here a value is shown only if its type can't hold a secret, or if it is listed below. So a field
that a later vLLM adds is left out unless it is a switch, a number or one of a fixed set of words.
"""

import dataclasses
import math
import platform
import re
from enum import Enum
from importlib.metadata import version
from typing import Any, Literal, get_args, get_origin

import torch
from vllm import envs
from vllm.config import VllmConfig

from app.json_types import JsonObject

# The free text that is shown, by the name of its field.
_TEXT_FIELDS = frozenset(
    {
        *("model", "tokenizer", "served_model_name", "revision", "tokenizer_revision", "quantization"),
        *("load_format", "backend", "sleep_preserve_parameter_names", "target_modules"),
    }
)
_SWITCHES = ("VLLM_SERVER_DEV_MODE", "VLLM_ALLOW_RUNTIME_LORA_UPDATING", "VLLM_ALLOW_INSECURE_SERIALIZATION")
# The text is one line of the main settings. These are vLLM's names there, with the field for each.
_IN_TEXT = {
    "model_config": (
        *("model", "tokenizer", "skip_tokenizer_init", "tokenizer_mode", "revision", "tokenizer_revision"),
        *("trust_remote_code", "dtype", "max_model_len", "quantization", "enforce_eager", "seed"),
        "served_model_name",
    ),
    "load_config": ("load_format",),
    "parallel_config": ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    "cache_config": ("cache_dtype", "enable_prefix_caching"),
    "scheduler_config": ("enable_chunked_prefill",),
}
_NAMES_IN_TEXT = {"max_model_len": "max_seq_len", "cache_dtype": "kv_cache_dtype"}
_QUOTED_IN_TEXT = ("model", "tokenizer")
_URL = re.compile(r"([^/]*://)(?:.*@)?([^?#]*).*", re.DOTALL)
_HIDDEN = object()


def server_info(config: VllmConfig, form: Literal["text", "json"]) -> JsonObject:
    shown = _shown_fields(config)
    return {
        "vllm_config": shown if form == "json" else _as_text(shown),
        "vllm_env": {name: bool(getattr(envs, name)) for name in _SWITCHES},
        "system_env": {
            "python_version": platform.python_version(),
            **{f"{name}_version": version(name) for name in ("vllm", "torch", "transformers", "prefrontal")},
        },
    }


def _shown_fields(config: Any) -> JsonObject:
    shown = {}
    for field in dataclasses.fields(config):
        if field.name.startswith("_") or field.name == "hf_token":
            continue
        value = _shown(getattr(config, field.name, _HIDDEN), field)
        if value is not _HIDDEN:
            shown[field.name] = value
    return shown


def _shown(value: Any, field: dataclasses.Field[Any]) -> Any:
    """A field's value as JSON, or `_HIDDEN`."""
    if isinstance(value, Enum):
        return _shown(value.value, field) if isinstance(value.value, int) else value.name
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, torch.dtype | torch.device):
        return str(value)
    if isinstance(value, str) and field.name in _TEXT_FIELDS:
        return _without_credentials(value)
    if isinstance(value, str):
        return value if _is_listed(value, field.type) else _HIDDEN
    if isinstance(value, list | tuple) and field.name in _TEXT_FIELDS:
        return [_without_credentials(each) for each in value if isinstance(each, str)]
    # Not transformers' configurations, which are dataclasses too, with whatever the checkpoint has.
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("vllm.config."):
        return _shown_fields(value)
    return _HIDDEN


def _is_listed(word: str, annotation: Any) -> bool:
    """Whether a `Literal` in the annotation has this word."""
    if get_origin(annotation) is Literal:
        return word in get_args(annotation)
    return any(_is_listed(word, part) for part in get_args(annotation))


def _without_credentials(text: str) -> str:
    """The text or, if it is a URL, that without its user, password, query and fragment."""
    if not (url := _URL.fullmatch(text)):
        return text
    # An @ may be in a password or in a query, and then it is unclear which part is the address.
    return url[1] if re.search(r"[?#].*@", text, re.DOTALL) else url[1] + url[2]


def _as_text(shown: JsonObject) -> str:
    settings = ((name, shown[part].get(name)) for part, names in _IN_TEXT.items() for name in names)
    return ", ".join(
        f"{_NAMES_IN_TEXT.get(name, name)}={repr(value) if name in _QUOTED_IN_TEXT else value}"
        for name, value in settings
    )
