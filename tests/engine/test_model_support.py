"""Models that can't be served rightly stop the start, from their configuration alone."""

import json
from unittest import mock

import pytest
import transformers
from vllm.config import ModelConfig
from vllm.platforms import current_platform

from app.engine.model_support import check_model
from app.errors import StartupError
from tests.api.test_custom_grammars import for_chat
from tests.runtime.test_command import refusal
from tests.support.replay import saying
from tests.support.templates import EMBEDDER, SMOLLM2


@pytest.mark.slow
def test_whisper(tmp_path):
    transformers.WhisperConfig(architectures=["WhisperForConditionalGeneration"]).save_pretrained(tmp_path)
    assert "only transcribes speech" in refusal(tmp_path, "--port", 0)


@pytest.mark.slow
def test_unlimited_ocr_2_which_has_no_tokenizer_mode_of_its_own(tmp_path):
    text = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 100}
    sparse = {"training_stage": "dash", "dash_stage0": "head_cls", "sparse_rope_page_span": 0}
    sparse |= dict.fromkeys(("sparse_main_rope_mode", "sparse_rope_mode"), "page2d")
    sparse |= dict.fromkeys(("use_sparse_attention", "image_bucket_constraint", "dash_image_only"), True)
    sparse |= {"sparse_attention_freq": [1], "sparse_index_dim": 32, "dash_sigma": 1, "dash_topk_blocks": 1}
    sparse |= {"sparse_local_block": 2, "sparse_block_size": 64}
    config = {"architectures": ["UnlimitedOCRForCausalLM"], "model_type": "unlimited-ocr"}
    config |= {"language_config": text, "sparse_attention_config": sparse}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match="Unlimited-OCR 2"):
        check_model(ModelConfig(str(tmp_path)))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tokenizer_mode": "kimi_audio"}, "transcription"),
        ({"tokenizer_mode": "terratorch"}, "tensors"),
        ({"hf_overrides": {"is_encoder_decoder": True}}, "encoder-decoder"),
    ],
)
def test_the_reason_is_given(options, reason):
    with pytest.raises(StartupError, match=reason):
        check_model(ModelConfig(SMOLLM2, **options))


def test_a_cpu_build_that_takes_no_logits_processor_serves_only_pooling_models():
    generating, pooling = ModelConfig(SMOLLM2), ModelConfig(EMBEDDER)
    check_model(generating)
    with mock.patch.object(type(current_platform), "uses_standalone_cpu_model_runner", return_value=True):
        check_model(pooling)
        with pytest.raises(StartupError, match="Without Triton"):
            check_model(generating)


def test_a_diffusion_model_refuses_what_acts_on_single_tokens(hermes, monkeypatch):
    monkeypatch.setattr(hermes.core.model.checkpoint, "is_diffusion", True)
    tools = [{"type": "function", "function": {"name": "wait"}}]
    refused = {
        "response_format": {"response_format": {"type": "json_object"}},
        "tool_choice": {"tools": tools, "tool_choice": "required"},
        "thinking_token_budget": {"thinking_token_budget": 5},
        "logits_processors": {"logits_processors": [{"name": "any"}]},
    }
    for param, fields in refused.items():
        response = hermes.http.post("/v1/chat/completions", json={"messages": saying("Hi."), **fields})
        error = response.json()["error"]
        assert (response.status_code, error["param"], "diffusion" in error["message"]) == (400, param, True)
    body = {"messages": saying("Hi."), "tools": tools, "max_tokens": 100}
    response = hermes.http.post("/v1/chat/completions", json=body)
    assert response.json()["choices"][0]["message"]["content"] == "Hi."
    assert response.headers["x-request-adjusted"] == "answer_reserve=ignored"
    response = hermes.http.post(
        "/v1/chat/completions", json={"messages": saying("Hi."), "tools": [for_chat("a", "regex")]}
    )
    assert (response.status_code, response.headers["x-request-adjusted"]) == (200, "tools.format=text")
