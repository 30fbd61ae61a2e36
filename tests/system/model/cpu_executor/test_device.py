import pytest
from transformers import AutoConfig

from app.engine.device import DeviceError, describe_device
from tests.support.cpu_engine import caches_prefixes, fitted, in_engine

pytestmark = pytest.mark.slow


def test_the_fallback_says_what_it_is():
    assert in_engine(describe_device, "auto").fallback
    with pytest.raises(DeviceError, match="no GPU was found"):
        in_engine(describe_device, "cuda")


def test_defaults_suit_a_cpu_and_flags_win():
    assert in_engine(fitted, {}) == ("float32", 64, 512)
    flags = {"dtype": "bfloat16", "max_num_seqs": 2, "max_num_batched_tokens": 4096}
    assert in_engine(fitted, flags) == tuple(flags.values())


def test_tensor_parallelism_is_refused():
    with pytest.raises(DeviceError, match="--tensor-parallel-size above 1 needs a GPU"):
        in_engine(fitted, {"tensor_parallel_size": 2})


@pytest.mark.parametrize(
    "flags",
    [{"enable_return_routed_experts": True}, {"aux_output_config": {"enable_return_routed_experts": True}}],
)
def test_routed_experts_are_refused(flags):
    with pytest.raises(DeviceError, match="--enable-return-routed-experts needs a GPU"):
        in_engine(fitted, flags)


def test_a_hybrid_model_runs_without_prefix_caching(tmp_path):
    AutoConfig.for_model("qwen3_5_text", architectures=["Qwen3_5ForCausalLM"]).save_pretrained(tmp_path)
    assert not in_engine(caches_prefixes, str(tmp_path))
