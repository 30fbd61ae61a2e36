import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from vllm.distributed.weight_transfer.sparse_disk_engine import save_sparse_patches
from vllm.distributed.weight_transfer.sparse_nccl_engine import SparseWeightPatch

from app.engine.plugins.cpu.weight_transports import PatchReceiver
from app.engine.plugins.cpu.weight_writer import WeightWriter

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": True}
SIZES |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def made(seed):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", **SIZES)).requires_grad_(False)


@pytest.fixture
def model(tmp_path):
    made(0).save_pretrained(tmp_path / "first")
    return AutoModelForCausalLM.from_pretrained(tmp_path / "first").requires_grad_(False)


def test_a_checkpoints_single_experts_go_into_the_fused_ones_and_tied_weights_stay_tied(model, tmp_path):
    made(1).save_pretrained(tmp_path / "second")
    writer = WeightWriter(model, [], None)
    writer.write_folder(tmp_path / "second")
    writer.check_whole()
    torch.testing.assert_close(model.state_dict(), made(1).state_dict())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    kept = AutoModelForCausalLM.from_pretrained(tmp_path / "first")
    torch.testing.assert_close(kept.state_dict(), made(0).state_dict())


def test_an_update_may_lack_only_what_is_preserved(model):
    writer = WeightWriter(model, ["*.embed_tokens.*"], None)
    for name, parameter in made(1).named_parameters():
        if "embed_tokens" not in name and "gate_up_proj" not in name:
            writer.write(name, parameter.bfloat16())
    for _ in range(8):
        writer.write("model.layers.0.mlp.experts.0.gate_proj.weight", torch.ones(16, 32))
    with pytest.raises(ValueError, match=r"lacks 1, such as model.layers.0.mlp.experts.gate_up_proj"):
        writer.check_whole()


def test_vllms_patches_are_applied_to_the_checkpoint_in_order(model, tmp_path):
    def patch(name, shape, indices, values):
        return SparseWeightPatch(
            name=name, full_shape=shape, indices=torch.tensor(indices), values=torch.tensor(values)
        )

    up = "model.layers.0.mlp.experts.2.up_proj.weight"
    first = [patch("model.norm.weight", (32,), [1, 2], [5.0, 6.0]), patch(up, (16, 32), [33], [7.0])]
    save_sparse_patches(first, tmp_path, 1)
    save_sparse_patches([patch("model.norm.weight", (32,), [2], [8.0])], tmp_path, 2)
    model.lm_head.weight.zero_()
    writer = WeightWriter(model, [], lambda: made(0))
    PatchReceiver({"patch_dir": str(tmp_path)}, None).receive({"version": 2}, writer)
    writer.check_whole()
    expected = made(0)
    expected.model.norm.weight[1:3] = torch.tensor([5.0, 8.0])
    expected.model.layers[0].mlp.experts.gate_up_proj[2, 16 + 1, 1] = 7
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
