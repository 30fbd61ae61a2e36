from types import SimpleNamespace

import pytest
from transformers import BertConfig, RobertaConfig
from vllm.config import PoolerConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker.gpu.sample.logits_processor import build_custom_logits_processors

from app.engine.device import Device
from app.engine.launch.engine_args import _fit_to_pooling
from app.engine.processor_registry import LOGITS_HOOK, Processors
from app.errors import StartupError
from tests.support.processors import SPECS


@pytest.fixture
def fitted(monkeypatch):
    def fit(*, on_cpu=False, can_split=False, specs=(), **changes):
        device = Device("test", fallback=on_cpu)
        monkeypatch.setattr("app.engine.launch.engine_args.describe_device", lambda _: device)
        args = EngineArgs(
            enable_chunked_prefill=True,
            enable_prefix_caching=True,
            long_prefill_token_threshold=8,
            max_num_batched_tokens=64,
        )
        Processors(specs).configure(args)
        fields = {
            "runner_type": "pooling",
            "architecture": "BertModel",
            "hf_config": BertConfig(),
            "max_model_len": 514,
            "pooler_config": PoolerConfig(),
            "logits_processors": args.logits_processors,
            "is_prefix_caching_supported": can_split,
            "is_chunked_prefill_supported": can_split,
        }
        model = SimpleNamespace(**fields | changes)
        _fit_to_pooling(args, model)
        return args, model

    return fit


def test_vllms_gpu_workers_are_given_no_logits_processor_to_refuse(fitted):
    _, model = fitted()
    assert build_custom_logits_processors(None, None, True, model.logits_processors or ()) == []
    _, model = fitted(runner_type="generate")
    assert model.logits_processors == [LOGITS_HOOK]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (False, False, 0, 64)),
        ({"can_split": True}, (True, True, 8, 64)),
        ({"can_split": True, "on_cpu": True}, (False, False, 0, 514)),
    ],
)
def test_a_prompt_is_split_between_steps_only_where_its_pooler_can_take_that(fitted, options, expected):
    args, _ = fitted(**options)
    splitting = (args.enable_chunked_prefill, args.enable_prefix_caching, args.long_prefill_token_threshold)
    assert (*splitting, args.max_num_batched_tokens) == expected


def test_robertas_spare_positions_are_no_context(fitted):
    assert fitted(hf_config=RobertaConfig(max_position_embeddings=514))[1].max_model_len == 512
    assert fitted()[1].max_model_len == 514


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"specs": SPECS}, "logits processor"),
        ({"pooler_config": PoolerConfig(enable_chunked_processing=True)}, "enable_chunked_processing"),
    ],
)
def test_what_would_have_no_effect_is_refused(fitted, options, named):
    with pytest.raises(StartupError, match=named):
        fitted(**options)
