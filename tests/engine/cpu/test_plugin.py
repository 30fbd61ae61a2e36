import subprocess
import sys
from types import SimpleNamespace

import pytest
from transformers import AutoConfig

from app.engine.cpu import plugin
from app.engine.device import DeviceError, describe_device
from tests.support.cpu_engine import caches_prefixes, fitted, in_engine


def absent():
    return None


def present():
    return "some.Platform"


def broken():
    raise OSError("no driver")


@pytest.mark.parametrize(
    ("device", "gpu", "other_plugin", "chosen"),
    [
        (None, absent, absent, False),
        ("auto", absent, absent, True),
        ("auto", broken, broken, True),
        ("auto", present, absent, False),
        ("auto", absent, present, False),
        ("cuda", absent, absent, False),
        ("cpu", present, absent, True),
        ("cpu", absent, present, False),
    ],
)
def test_the_fallback_is_the_last_resort(monkeypatch, device, gpu, other_plugin, chosen):
    platforms = SimpleNamespace(
        builtin_platform_plugins={"cuda": gpu, "cpu": absent},
        PLATFORM_PLUGINS_GROUP="platforms",
        load_plugins_by_group=lambda group: {"prefrontal": plugin.platform, "other": other_plugin},
    )
    monkeypatch.setitem(sys.modules, "vllm.platforms", platforms)
    monkeypatch.setattr(plugin, "_has_rival", plugin._has_rival.__wrapped__)
    monkeypatch.delenv(plugin.DEVICE_VARIABLE, raising=False)
    if device:
        monkeypatch.setenv(plugin.DEVICE_VARIABLE, device)
    assert plugin.platform() == (plugin.PLATFORM if chosen else None)


def test_choosing_a_device_imports_nothing_heavy():
    code = "import sys, app.engine.device; assert not {'vllm', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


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


def test_a_hybrid_model_runs_without_prefix_caching(tmp_path):
    AutoConfig.for_model("qwen3_5_text", architectures=["Qwen3_5ForCausalLM"]).save_pretrained(tmp_path)
    assert not in_engine(caches_prefixes, str(tmp_path))
