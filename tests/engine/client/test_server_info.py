import copy
import json

import pytest
from vllm.config import KVTransferConfig, LoRAConfig, WeightTransferConfig

from app.engine.client.server_info import server_info

SECRET = "s3cr3t"


@pytest.fixture
def config(hermes):
    config = copy.copy(hermes.core.config)
    for part in ("model_config", "load_config", "observability_config"):
        setattr(config, part, copy.copy(getattr(config, part)))
    return config


def test_it_has_what_trl_reads(config):
    assert server_info(config, "json")["vllm_config"]["lora_config"] is None
    config.lora_config, config.weight_transfer_config = LoRAConfig(max_loras=3), WeightTransferConfig()
    config.model_config.sleep_preserve_parameter_names = ["*.table"]
    shown = server_info(config, "json")["vllm_config"]
    model = {
        "dtype": "torch.bfloat16",
        "logprobs_mode": "raw_logprobs",
        "return_sampling_mask": False,
        "sleep_preserve_parameter_names": ["*.table"],
        "max_model_len": 32768,
    }
    assert model.items() <= shown["model_config"].items()
    assert {"max_loras": 3, "max_lora_rank": 16}.items() <= shown["lora_config"].items()
    assert shown["parallel_config"]["data_parallel_size"] == 1
    assert shown["weight_transfer_config"] == {"backend": "nccl"}


def test_the_text_is_a_part_of_vllms(config):
    settings = server_info(config, "text")["vllm_config"].split(", ")
    assert len(settings) > 10
    assert set(settings) <= set(str(config).split(", "))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        (f"s3://ada:{SECRET}@bucket/model", "s3://bucket/model"),
        (f"https://ada:a/{SECRET}@b@host/model", "https://host/model"),
        (f"https://host/model?signature={SECRET}", "https://host/model"),
        (f"https://host/model?user=a@{SECRET}", "https://"),
        (f"https://ada:{SECRET}#@host/model", "https://"),
    ],
)
def test_it_has_no_secret(config, monkeypatch, url, shown):
    for name in ("VLLM_API_KEY", "HF_TOKEN", "S3_SECRET_ACCESS_KEY", "VLLM_USAGE_STATS_SERVER"):
        monkeypatch.setenv(name, SECRET)
    model = config.model_config
    model.model = model.tokenizer = model.model_weights = url
    model.served_model_name, model.hf_token, model.hf_overrides = [url], SECRET, {"token": SECRET}
    config.load_config.model_loader_extra_config = {"password": SECRET}
    config.observability_config.otlp_traces_endpoint = f"https://host/{SECRET}"
    config.additional_config = {"key": SECRET}
    config.kv_transfer_config = KVTransferConfig(kv_connector_extra_config={"auth": SECRET, "pin": 7351})
    for form in ("text", "json"):
        dumped = json.dumps(server_info(config, form), allow_nan=False)
        assert SECRET not in dumped
        assert '"pin"' not in dumped
    assert server_info(config, "json")["vllm_config"]["model_config"]["model"] == shown
