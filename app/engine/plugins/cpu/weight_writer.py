"""Writes new weights into the CPU executor's model in place, and checks that an update has them all.

The model's parameters stay the same objects, so tied ones stay tied, and adapters stay on their layers.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

_MAX_NAMED = 4


class WeightWriter:
    """One update. `preserved` are the patterns of the parameters that it may leave out."""

    def __init__(
        self, model: PreTrainedModel, preserved: Sequence[str], load_checkpoint: Callable[[], PreTrainedModel]
    ) -> None:
        self._model = model
        self._preserved = preserved
        self._load_checkpoint = load_checkpoint
        self._targets = _targets_in(model)
        # The size of each part that has been written, by its storage and its address.
        self._written: dict[tuple[int, int], int] = {}

    def write(self, name: str, tensor: torch.Tensor) -> None:
        """Write a tensor. One that the model has no place for, such as a draft's, is skipped as in vLLM."""
        if (target := self._target(name)) is None:
            return
        if target.shape != tensor.shape:
            raise ValueError(f"{name} has the shape {list(target.shape)}, and not {list(tensor.shape)}.")
        target.copy_(tensor)
        self._written[_storage(target), target.data_ptr()] = target.numel()

    def patch(self, name: str, indices: torch.Tensor, values: torch.Tensor) -> None:
        """Write `values` at the flat `indices` of a tensor."""
        if (target := self._target(name)) is None:
            raise ValueError(f"The model has no tensor {name}.")
        target.put_(indices.long(), values.to(target.dtype))

    def write_checkpoint(self) -> None:
        """Write the weights that the engine would start with."""
        for name, tensor in self._load_checkpoint().state_dict().items():
            self.write(name, tensor)

    def write_folder(self, folder: Path) -> None:
        for path in folder.glob("*.safetensors"):
            with safe_open(path, framework="pt") as file:
                for name in file.offset_keys():
                    self.write(name, file.get_tensor(name))

    def check_whole(self) -> None:
        """Raise unless every parameter has been written, as vLLM's workers do."""
        written = Counter[int]()
        for (storage, _), size in self._written.items():
            written[storage] += size
        missing = [
            name
            for name, parameter in rewritten_parameters(self._model, self._preserved)
            if written[_storage(parameter)] < parameter.numel()
        ]
        if missing:
            named = ", ".join(missing[:_MAX_NAMED])
            raise ValueError(f"An update must have all parameters. It lacks {len(missing)}, such as {named}.")

    def _target(self, name: str) -> torch.Tensor | None:
        # A base model's checkpoint has no prefix, and that of a model with a head has one.
        prefix = f"{self._model.base_model_prefix}."
        names = (name, prefix + name, name.removeprefix(prefix))
        return next((self._targets[each] for each in names if each in self._targets), None)


def rewritten_parameters(
    model: torch.nn.Module, preserved: Sequence[str]
) -> Iterator[tuple[str, torch.nn.Parameter]]:
    """The parameters that an update must have, and that sleep at level 2 discards."""
    for name, parameter in model.named_parameters():
        if not any(fnmatchcase(name, pattern) for pattern in preserved):
            yield name, parameter


class _KeepingViews(TorchFunctionMode):
    """Skips `contiguous`, so that the parts into which transformers cuts a parameter are views of it."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is torch.Tensor.contiguous else function(*args, **kwargs or {})


def _targets_in(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """The model's memory, by transformers' names and by a checkpoint's, which may be for a single expert."""
    for parameter in model.parameters():
        # Those that lie in a mapped file share its storage, and would change if a trainer rewrote the file.
        if not parameter.untyped_storage().resizable():
            parameter.data = parameter.data.clone()
    state = model.state_dict()
    storages = set(map(_storage, state.values()))
    with _KeepingViews():
        as_saved = revert_weight_conversion(model, state)
    return {name: part for name, part in as_saved.items() if _storage(part) in storages} | state


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
