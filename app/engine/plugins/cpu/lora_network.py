"""LoRA for any network: the requests of each adapter have a forward pass of their own."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from cachetools import LRUCache
from vllm.config.lora import LoRAConfig
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.lora.utils import is_in_target_modules
from vllm.v1.core.sched.output import SchedulerOutput

from app.engine.plugins.cpu.networks import Network, Segment
from app.engine.plugins.unapplied_lora import OUTSIDE_TARGETS, check_applied, has_effect

Weights = dict[torch.nn.Linear, LoRALayerWeights]
# vLLM's models fuse these layers, so `--lora-target-modules` may name them together.
_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


class LoadedAdapters:
    """The LoRA adapters in memory, and which one each request uses.

    Like a GPU worker, it keeps `--max-cpu-loras` adapters, and reads another when a step needs it.
    """

    def __init__(self, model: torch.nn.Module, config: LoRAConfig) -> None:
        self._config = config
        self._layers = {
            name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)
        }
        self._loaded: LRUCache[int, Weights] = LRUCache(config.max_cpu_loras or config.max_loras)
        self._chosen: dict[str, LoRARequest | None] = {}

    def load(self, adapter: LoRARequest) -> Weights:
        if adapter.lora_int_id not in self._loaded:
            self._loaded[adapter.lora_int_id] = self._read(adapter)
        return self._loaded[adapter.lora_int_id]

    def unload(self, adapter_id: int) -> bool:
        return self._loaded.pop(adapter_id, None) is not None

    def follow(self, step: SchedulerOutput) -> None:
        """Note the adapters of the step's new requests, and forget those of the finished ones."""
        for request_id in step.finished_req_ids:
            self._chosen.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            self._chosen[new.req_id] = new.lora_request

    def grouped(self, request_ids: Sequence[str]) -> dict[LoRARequest | None, list[str]]:
        groups: dict[LoRARequest | None, list[str]] = {}
        for request_id in request_ids:
            groups.setdefault(self._chosen[request_id], []).append(request_id)
        return groups

    @contextlib.contextmanager
    def applied(self, adapter: LoRARequest | None) -> Iterator[None]:
        """Add the adapter's weights to the model's layers until the block ends."""
        with contextlib.ExitStack() as hooks:
            if adapter:
                for layer, weights in self.load(adapter).items():
                    hooks.enter_context(layer.register_forward_hook(partial(_add_product, weights)))
            yield

    def _read(self, adapter: LoRARequest) -> Weights:
        peft = PEFTHelper.from_local_dir(adapter.lora_path, None)
        peft.validate_legal(self._config)
        read = LoRAModel.from_local_checkpoint(
            adapter.lora_path,
            {name.rpartition(".")[2] for name in self._layers},
            peft,
            lora_model_id=adapter.lora_int_id,
            device="cpu",
            dtype=self._config.lora_dtype,
        )
        if read.modules_to_save:
            raise ValueError("An adapter with a head of its own needs a GPU.")
        if not read.loras:
            raise ValueError("It has no LoRA weights.")
        applied = {name: each for name, each in read.loras.items() if self._is_target(name)}
        left_out = [name for name, each in read.loras.items() if name not in applied and has_effect(each)]
        check_applied(dict.fromkeys(left_out, OUTSIDE_TARGETS), applies_any=bool(applied))
        return {self._layer_for(name, each): each for name, each in applied.items()}

    def _is_target(self, name: str) -> bool:
        return bool(is_in_target_modules(name, self._config.target_modules, _FUSED))

    def _layer_for(self, name: str, weights: LoRALayerWeights) -> torch.nn.Linear:
        layer = self._layers.get(name)
        if layer is None:
            raise ValueError(f"The model has no layer {name}.")
        shapes = (weights.lora_a.shape, weights.lora_b.shape)
        if shapes != ((weights.rank, layer.in_features), (layer.out_features, weights.rank)):
            raise ValueError(f"The weights for {name} were made for a model of another size.")
        return layer


class LoraNetwork:
    """Runs a network once for each adapter in a step.

    Requests with different adapters share no cache block, so the order of the passes doesn't matter.
    """

    def __init__(self, network: Network, adapters: LoadedAdapters) -> None:
        self._network = network
        self._adapters = adapters

    def forward(self, segments: Sequence[Segment]) -> Sequence[torch.Tensor]:
        by_id = {segment.request_id: segment for segment in segments}
        logits: dict[str, torch.Tensor] = {}
        for adapter, ids in self._adapters.grouped(list(by_id)).items():
            with self._adapters.applied(adapter):
                logits.update(zip(ids, self._network.forward([by_id[each] for each in ids]), strict=True))
        return [logits[request_id] for request_id in by_id]

    def forget(self, request_id: str) -> None:
        self._network.forget(request_id)


def _add_product(
    weights: LoRALayerWeights, layer: torch.nn.Linear, inputs: tuple[torch.Tensor], output: torch.Tensor
) -> torch.Tensor:
    low_rank = inputs[0].to(weights.lora_a.dtype) @ weights.lora_a.T
    return output + (low_rank @ weights.lora_b.T * weights.scaling).to(output.dtype)
