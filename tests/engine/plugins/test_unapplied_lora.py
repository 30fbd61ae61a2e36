"""An adapter that the model would ignore is refused, on a CPU and in vLLM's workers."""

from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.config.lora import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, ReplicatedLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.interfaces import SupportsLoRA
from vllm.model_executor.models.utils import PPMissingLayer

from app.engine.plugins.cpu.lora_network import LoadedAdapters
from app.engine.plugins.unapplied_lora import check_workers
from tests.support.adapters import write_adapter

SIZE = 8
BOTH_LAYERS = [f"layers.{at}.{name}" for at in range(2) for name in ("gate_proj", "up_proj", "down_proj")]


@pytest.fixture(autouse=True)
def no_pinned_memory(monkeypatch):
    for module in ("lora_model", "model_manager"):
        monkeypatch.setattr(f"vllm.lora.{module}.PIN_MEMORY", False)


def request_for(folder, names, untrained=()):
    weights = Path(write_adapter(folder, dict.fromkeys(names, (SIZE, SIZE))), "adapter_model.safetensors")
    tensors = load_file(weights)
    for name in untrained:
        tensors[f"base_model.model.{name}.lora_B.weight"] = torch.zeros(SIZE, 4)
    save_file(tensors, weights)
    return LoRARequest("tuned", 1, str(folder))


def config_for(targets):
    return LoRAConfig(target_modules=targets, max_cpu_loras=1, lora_dtype=torch.float32)


def load_on_cpu(request, targets):
    names = ("gate_proj", "up_proj", "down_proj")
    layers = [torch.nn.ModuleDict({name: torch.nn.Linear(SIZE, SIZE) for name in names}) for _ in range(2)]
    model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList(layers)})
    LoadedAdapters(model, config_for(targets)).load(request)


class Stage(torch.nn.Module, SupportsLoRA):
    """The layers of vLLM's that one worker has."""

    packed_modules_mapping = {"gate_up_proj": ["gate_proj", "up_proj"]}  # noqa: RUF012
    config = None

    def __init__(self, own_layers):
        super().__init__()
        self.layers = torch.nn.ModuleList(
            self.layer() if at in own_layers else PPMissingLayer() for at in (0, 1)
        )

    def layer(self):
        fused = MergedColumnParallelLinear(SIZE, [SIZE, SIZE], bias=False)
        return torch.nn.ModuleDict({"gate_up_proj": fused, "down_proj": ReplicatedLinear(SIZE, SIZE)})


def mounted(**parts):
    """A model whose layers lie under these prefixes."""
    model = Stage(())
    for prefix, part in parts.items():
        model.add_module(prefix, part)
    return model


def load_in_workers(request, targets, new_models=lambda: [Stage((0, 1))], **traits):
    """vLLM's own manager loads the adapter. The kernels and the process group are stand-ins.

    `traits` are what the manager would have found out about a pooling or a multimodal model.
    """
    config = mock.MagicMock(lora_config=config_for(targets))
    config.scheduler_config.max_num_batched_tokens = 8
    config.parallel_config.enable_expert_parallel = False
    workers = []
    with (
        set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))),
        mock.patch("vllm.distributed.parallel_state._TP", SimpleNamespace(rank_in_group=0, world_size=1)),
        mock.patch("vllm.lora.model_manager.get_punica_wrapper"),
    ):
        for model in new_models():
            manager = LRUCacheWorkerLoRAManager(config, torch.device("cpu"), {})
            manager.create_lora_manager(model, config)
            vars(manager._adapter_manager).update(traits)
            assert manager.add_adapter(request)
            workers.append(SimpleNamespace(model_runner=SimpleNamespace(lora_manager=manager)))
    executor = SimpleNamespace(collective_rpc=lambda method, args: [method(each, *args) for each in workers])
    check_workers(executor, request.lora_int_id)


def load_in_a_pipeline(request, targets):
    load_in_workers(request, targets, lambda: [Stage((0,)), Stage((1,))])


@pytest.fixture(params=[load_on_cpu, load_in_workers, load_in_a_pipeline])
def load(request):
    return request.param


@pytest.mark.parametrize(
    ("names", "targets"),
    [
        (BOTH_LAYERS, None),
        (BOTH_LAYERS, ["gate_up_proj", "down_proj"]),
        (BOTH_LAYERS, ["gate_proj", "up_proj", "down_proj"]),
        (["layers.1.up_proj"], ["up_proj"]),
    ],
)
def test_an_adapter_that_is_applied_whole_loads(load, tmp_path, names, targets):
    load(request_for(tmp_path, names), targets)


def test_an_adapter_outside_the_target_modules_is_refused(load, tmp_path):
    with pytest.raises(ValueError, match="its weights for down_proj are outside --lora-target-modules"):
        load(request_for(tmp_path, ["layers.0.down_proj"]), ["gate_up_proj"])


def test_the_target_modules_may_choose_a_part_of_an_adapter(load, tmp_path):
    with mock.patch("app.engine.plugins.unapplied_lora.logger") as log:
        load(request_for(tmp_path, BOTH_LAYERS), ["gate_up_proj"])
    assert "down_proj are outside --lora-target-modules" in log.warning.call_args.args[1]


@pytest.mark.parametrize("name", ["decoder.layers.0.up_proj", "layers.2.down_proj"])
@pytest.mark.parametrize("others", [[], BOTH_LAYERS])
def test_an_adapter_with_weights_for_no_layer_is_refused(load, tmp_path, name, others):
    with pytest.raises(ValueError, match=f"no layer {name}|{name} match no layer"):
        load(request_for(tmp_path, [name, *others]), None)


def test_weights_that_change_nothing_may_lie_outside(load, tmp_path):
    with mock.patch("app.engine.plugins.unapplied_lora.logger") as log:
        load(request_for(tmp_path, BOTH_LAYERS, untrained=BOTH_LAYERS[2::3]), ["gate_up_proj"])
    log.warning.assert_not_called()


def test_an_adapter_without_weights_is_refused(tmp_path):
    request = request_for(tmp_path, BOTH_LAYERS)
    save_file({}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(ValueError, match="no LoRA weights"):
        load_on_cpu(request, None)


def test_a_pooling_model_takes_names_without_their_prefix(tmp_path):
    request = request_for(tmp_path, BOTH_LAYERS)
    load_in_workers(request, None, lambda: [mounted(model=Stage((0, 1)))], is_pooling_model=True)


def test_a_multimodal_model_takes_a_text_adapter_and_needs_a_flag_for_its_encoder(tmp_path):
    def load(names):
        prefixes = SimpleNamespace(language_model=["llm"], tower_model=["visual."], connector=[])
        traits = {"supports_mm": True, "supports_tower_connector_lora": False, "mm_mapping": prefixes}
        load_in_workers(request_for(tmp_path, names), None, lambda: [mounted(llm=Stage((0, 1)))], **traits)

    text_names = [f"model.{name}" for name in BOTH_LAYERS]
    load(text_names)
    with pytest.raises(ValueError, match=r"visual\.0\.up_proj and 1 more need --enable-tower-connector-lora"):
        load([*text_names, "visual.0.up_proj", "visual.1.up_proj"])


def test_weights_for_embeddings_need_their_flag(tmp_path):
    def new_models():
        model = mounted(model=Stage((0, 1)), embed_tokens=VocabParallelEmbedding(SIZE, SIZE))
        model.embedding_modules = {"embed_tokens": "input_embeddings"}
        return [model]

    with pytest.raises(ValueError, match="embed_tokens need --enable-lora-embedding-modules"):
        load_in_workers(request_for(tmp_path, ["model.layers.0.up_proj", "embed_tokens"]), None, new_models)


def test_an_executor_without_workers_takes_any_adapter():
    executor = mock.Mock(**{"collective_rpc.return_value": [None]})
    check_workers(executor, 1)
    executor.collective_rpc.assert_called_once()
