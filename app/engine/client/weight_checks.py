"""Checks what a trainer announces, before a worker waits for it or writes it.

A worker finds a wrong name or shape only when it has overwritten the tensors before it, and some loaders
skip or crop it in silence. The model's tensors may go by their names in transformers' class, which TRL sends,
or by those in a checkpoint. vLLM's loaders take both, so both are known here.
"""

import contextlib
import dataclasses
import math
import os
from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from msgspec import json
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from vllm import envs
from vllm.config import ModelConfig, VllmConfig

from app.engine import patches
from app.engine.client.checkpoint import has_remote_workers
from app.engine.weight_state import MAX_PATH_BYTES
from app.errors import ApiError, one_line
from app.json_types import JsonObject
from app.logs import logger
from app.work import checkpoint

_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
# What an update counts for if it doesn't list its tensors: more than any model has.
_UNCOUNTED = 2**44
_MAX_DIMENSIONS = 8
_MAX_QUOTED = 256


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    is_float: bool


_Tensors = Mapping[str, _Tensor]


class _Manifest(NamedTuple):
    """The model's tensors under all their names. It is empty if they can't be known."""

    forms: Mapping[str, set[_Tensor]]
    # The fewest values that a whole update has.
    values: int


class UpdateChecks:
    """Raises a 400 that names what is wrong. The first check reads the model, so call them in a thread."""

    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self._workers: int = config.parallel_config.world_size_across_dp

    def values_in_model(self) -> int:
        return self._manifest.values

    def check_init(self, info: JsonObject) -> None:
        self._check_fields(info, "init_info")
        port, offset, size = (info.get(name) for name in ("master_port", "rank_offset", "world_size"))
        if isinstance(port, int) and not 0 < port < 2**16:
            raise _bad("init_info.master_port", f"{port} is no port")
        if isinstance(offset, int) and offset < 1:
            raise _bad("init_info.rank_offset", "It must be 1 or more, since the trainer has rank 0")
        if isinstance(offset, int) and isinstance(size, int) and not offset + self._workers <= size < 2**31:
            problem = f"{size} has no room for this server's {self._workers} ranks from rank {offset} on"
            raise _bad("init_info.world_size", problem)
        if isinstance(folder := info.get("patch_dir"), str):
            if len(folder.encode()) > MAX_PATH_BYTES or "\0" in folder:
                raise _bad("init_info.patch_dir", "No folder can have this name")
            _check_range(info, "base_version", "init_info")
        if info.get("metadata"):
            names, dtypes, shapes = map(list, zip(*info["metadata"], strict=True))
            self._check_tensors(names, dtypes, shapes, "init_info.metadata")

    def check_update(self, info: JsonObject | list[JsonObject], is_for_draft: bool) -> int:
        """Check one call's `update_info`, or that of each worker. Returns how many values it has."""
        if isinstance(info, dict):
            return self._check_one_update(info, "update_info", is_for_draft)
        if len(info) != self._workers:
            raise _bad("update_info", f"A list needs an entry for each of the {self._workers} workers")
        return max(
            self._check_one_update(each, f"update_info[{index}]", is_for_draft)
            for index, each in enumerate(info)
        )

    def check_patches(self, folder: str, present: int, wanted: int) -> None:
        """Check that the files of `sparse_disk` lead from the version that the workers have to another."""
        from vllm.distributed.weight_transfer.sparse_disk_engine import patch_file

        if wanted < present:
            raise _bad("update_info.version", f"{wanted} is older than the version {present} that is loaded")
        for version in () if has_remote_workers(self._config) else range(present + 1, wanted + 1):
            if not os.path.isfile(patch_file(folder, version)):
                raise _bad("update_info.version", f"patch_dir has no file for the version {version}")

    def check_folder(self, path: str) -> None:
        """Check the checkpoint in a folder, unless only other machines may have it."""
        param = "kwargs.weights_path"
        try:
            if has_remote_workers(self._config) and not Path(path).is_dir():
                return
            tensors = _tensors_in(Path(path))
        except (OSError, SafetensorError, ValueError) as error:
            raise _bad(param, f"Its files can't be read: {one_line(error)[:_MAX_QUOTED]}") from None
        if not tensors:
            raise _bad(param, f"{path[:_MAX_QUOTED]!r} is no folder on the server with .safetensors files")
        for name, tensor in tensors.items():
            self._check_tensor(name, tensor, param, param, param)

    def _check_one_update(self, info: JsonObject, param: str, is_for_draft: bool) -> int:
        if info.get("ipc_handles_pickled") is not None and not envs.VLLM_ALLOW_INSECURE_SERIALIZATION:
            problem = "A pickle can run any code, so it needs VLLM_ALLOW_INSECURE_SERIALIZATION=1"
            raise _bad(f"{param}.ipc_handles_pickled", problem)
        self._check_fields(info, param)
        for name in ("src", "version"):
            _check_range(info, name, param)
        if self._backend is None or not (info.get("dtype_names") or info.get("shapes")):
            return 0 if "last" in info else _UNCOUNTED  # With `last`, it is a chunk that begins no tensor.
        names, dtypes, shapes = (info.get(name) or [] for name in ("names", "dtype_names", "shapes"))
        return self._check_tensors(names, dtypes, shapes, param, is_for_draft)

    def _check_fields(self, info: JsonObject, param: str) -> None:
        """Check `info` against the back end's own dataclass, which takes any value for a field."""
        if self._backend is None:
            return
        cls = self._backend.init_info_cls if param == "init_info" else self._backend.update_info_cls
        fields, types = {field.name: field for field in dataclasses.fields(cls)}, get_type_hints(cls)
        for name, value in info.items():
            if name not in fields:
                known = ", ".join(fields) or "none"
                raise _bad(param, f"{name[:_MAX_QUOTED]!r} is no field of it. Its fields are {known}")
            try:
                TypeAdapter(types[name]).validate_json(json.encode(value), strict=True)
            except ValidationError as error:
                problem = error.errors(include_input=False)[0]
                where = "".join(f"[{step}]" for step in problem["loc"] if isinstance(step, int))
                raise _bad(f"{param}.{name}{where}", problem["msg"]) from None
        for name, field in fields.items():
            if name not in info and field.default is field.default_factory is dataclasses.MISSING:
                raise _bad(f"{param}.{name}", "Field required")
        if info.get("ipc_handles_pickled") is None:  # Making the dataclass would unpickle it here.
            try:
                cls(**info)
            except ValueError as error:
                raise _bad(param, one_line(error)[: 2 * _MAX_QUOTED]) from None

    def _check_tensors(
        self, names: list[str], dtypes: list[str], shapes: list[list[int]], param: str, is_draft: bool = False
    ) -> int:
        if not len(names) == len(dtypes) == len(shapes):
            raise _bad(param, "names, dtype_names and shapes must have the same length")
        seen, values = set(), 0
        for index, (name, dtype, shape) in enumerate(zip(names, dtypes, shapes, strict=True)):
            checkpoint()
            params = [f"{param}.{field}[{index}]" for field in ("names", "dtype_names", "shapes")]
            if name in seen:
                raise _bad(params[0], f"{name[:_MAX_QUOTED]!r} is listed twice")
            if dtype not in _DTYPES:
                raise _bad(params[1], f"{dtype[:_MAX_QUOTED]!r} is no dtype of PyTorch's, such as 'bfloat16'")
            if len(shape) > _MAX_DIMENSIONS or not all(0 <= size < 2**40 for size in shape):
                raise _bad(params[2], f"No tensor can have the shape given for {name[:_MAX_QUOTED]!r}")
            if not is_draft:
                self._check_tensor(name, _Tensor(tuple(shape), _DTYPES[dtype].is_floating_point), *params)
            seen.add(name)
            values += math.prod(shape)
        return min(values, _UNCOUNTED)

    def _check_tensor(
        self, name: str, tensor: _Tensor, name_param: str, dtype_param: str, shape_param: str
    ) -> None:
        if not self._manifest.forms:
            return
        forms = self._manifest.forms.get(name)
        if not forms:
            raise _bad(name_param, f"The model has no tensor {name[:_MAX_QUOTED]!r}")
        if tensor.shape not in (shapes := sorted(form.shape for form in forms)):
            raise _bad(shape_param, f"{name} has the shape {list(shapes[0])}, and not {list(tensor.shape)}")
        is_quantized = self._config.model_config.quantization is not None
        if not tensor.is_float and tensor not in forms and not is_quantized:
            raise _bad(dtype_param, f"{name} must have a floating-point dtype")

    @cached_property
    def _backend(self) -> Any:
        """vLLM's class for the back end, or None for one that only the workers can import."""
        assert self._config.weight_transfer_config
        with contextlib.suppress(ImportError, ValueError):
            return patches.weight_transfer_class(self._config.weight_transfer_config.backend)
        return None

    @cached_property
    def _manifest(self) -> _Manifest:
        model = self._config.model_config
        stored = _stored_tensors(model)
        # transformers' class knows nothing of a quantized checkpoint's scales and packed shapes.
        is_packed = getattr(model.hf_config, "quantization_config", None) is not None
        namings = [] if is_packed and not stored else [stored, *_tensors_of_class(model)]
        forms = defaultdict[str, set[_Tensor]](set)
        totals = []
        for tensors in filter(None, namings):
            for name, tensor in tensors.items():
                forms[name].add(tensor)
            totals.append(
                sum(
                    math.prod(tensor.shape)
                    for name, tensor in tensors.items()
                    if not any(fnmatchcase(name, each) for each in model.sleep_preserve_parameter_names)
                )
            )
        if not forms:
            logger.warning("The model's tensors are unknown here, so only the workers check an update.")
        return _Manifest(dict(forms), min(totals, default=_UNCOUNTED))


def _tensors_of_class(model: ModelConfig) -> list[_Tensors]:
    """The tensors of transformers' class for the model: its parameters, all, and all as they are saved."""
    from transformers.core_model_loading import revert_weight_conversion

    try:
        config = transformers.AutoConfig.from_pretrained(
            model.hf_config_path or model.model,
            revision=model.revision,
            token=model.hf_token,
            trust_remote_code=False,
            **(model.hf_overrides if isinstance(model.hf_overrides, dict) else {}),
        )
        with torch.device("meta"):
            module = getattr(transformers, config.architectures[0])(config)
        state = module.state_dict()
        namings = [dict(module.named_parameters()), state, revert_weight_conversion(module, state)]
    except Exception:  # Remote code, or a format that transformers doesn't read.
        return []
    return [
        {name: _Tensor(tuple(each.shape), each.is_floating_point()) for name, each in tensors.items()}
        for tensors in namings
    ]


def _stored_tensors(model: ModelConfig) -> _Tensors:
    """The tensors of the checkpoint, if this machine has its files."""
    with contextlib.suppress(OSError, SafetensorError, ValueError):
        if Path(model.model).is_dir():
            return _tensors_in(Path(model.model))
        config = try_to_load_from_cache(model.model, "config.json", revision=model.revision)
        if isinstance(config, str):
            return _tensors_in(Path(config).parent)
    return {}


def _tensors_in(folder: Path) -> _Tensors:
    tensors = {}
    for file in folder.glob("*.safetensors"):
        with safe_open(file, framework="pt") as opened:
            for name in opened.offset_keys():
                header = opened.get_slice(name)
                tensors[name] = _Tensor(tuple(header.get_shape()), "F" in header.get_dtype())
    return tensors


def _check_range(info: JsonObject, name: str, param: str) -> None:
    if isinstance(info.get(name), int) and not 0 <= info[name] < 2**63:
        raise _bad(f"{param}.{name}", f"{info[name]} is out of range")


def _bad(param: str, problem: str) -> ApiError:
    return ApiError(f"{param}: {problem.rstrip('.')}.", param=param)
