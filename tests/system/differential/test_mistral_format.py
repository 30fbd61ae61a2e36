"""Models in Mistral's own format, with mistral-common's real tokenizer files and no flags."""

import json
import shutil
from importlib.resources import files

import pytest
from mistral_common.tokens.tokenizers.base import SpecialTokens, TokenizerVersion
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from app.cli.inspection import inspect_model
from tests.support.pictures import text, user
from tests.support.replay import saying
from tests.system.differential.chat_requests import (
    CALLS,
    IMAGE_REQUESTS,
    QUESTION,
    REQUESTS,
    STEP,
    TEXT_REQUESTS,
    TOOLS,
    said,
)
from tests.system.differential.code_requests import (
    FORMAT_REQUESTS,
    IMAGE_IN_RESULT,
    PREFILL,
    own_grammars,
    sound,
)
from tests.system.differential.comparison import AsIf, Refused, compare
from tests.system.differential.front_ends import FrontEnds
from tests.system.differential.made_up import TEMPLATES

DATA = files("mistral_common") / "data"
VISION = {"hidden_size": 64, "num_channels": 3, "image_size": 256, "patch_size": 16, "image_token_id": 10}
VISION |= {"intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "rope_theta": 1e4}
SPECTRUM = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
THINK = ("[THINK]", "[/THINK]")
_ORDINARY_TOKENS, _SPECIAL_TOKENS = 4000, 100

# For each case: the tokenizer's file or its settings, and the family that its model writes.
CASES = {
    "v1": ("tokenizer.model.v1", "plain"),
    "v2": ("mistral_instruct_tokenizer_240216.model.v2", "mistral_array"),
    "v3-sentencepiece": ("mistral_instruct_tokenizer_240323.model.v3", "mistral_array"),
    "v3": ({}, "mistral_array"),
    "v7-sentencepiece": ("mistral_instruct_tokenizer_241114.model.v7m1", "mistral_array"),
    "v7": ({}, "mistral_array"),
    "v11": ({"without": THINK}, "magistral"),
    "v13-instruct": ({"without": THINK}, "magistral"),
    "v13": ({}, "mistral"),
    "v15": ({"efforts": ["none", "high"]}, "mistral"),
    "v15-always-thinking": ({"efforts": ["low", "medium", "high"]}, "mistral_large_4"),
}


def tekken(version, without=(), efforts=None, audio=False):
    """The real Tekken file, cut short, as a file of this version."""
    file = json.loads((DATA / "tekken_240911.json").read_text())
    file["vocab"] = file["vocab"][:_ORDINARY_TOKENS]
    file["config"] |= {
        "version": version,
        "default_vocab_size": _ORDINARY_TOKENS + _SPECIAL_TOKENS,
        "default_num_special_tokens": _SPECIAL_TOKENS,
    }
    file["image"] = (file.pop("multimodal", None) or file["image"]) | {"max_image_size": VISION["image_size"]}
    if version not in ("v3", "v7") or audio:
        oldest = [token["token_str"].value for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
        names = dict.fromkeys(oldest + [token.value for token in SpecialTokens if token.value not in without])
        file["special_tokens"] = [
            {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
        ]
    if efforts:
        effort = {"type": "enum", "accepts_none": True, "default": efforts[0], "values": efforts}
        file["model_settings_builder"] = {"reasoning_effort": effort, "json_schema": {"type": "json_schema"}}
    if audio:
        rates = {"sampling_rate": 16000, "frame_rate": 12.5, "chunk_length_s": 2.0}
        file["audio"] = rates | {"audio_encoding_config": SPECTRUM}
    return json.dumps(file)


def checkpoint(folder, version, tokenizer, **params):
    if isinstance(tokenizer, str):
        shutil.copy(DATA / tokenizer, folder / f"tokenizer.model.{tokenizer.rpartition('.')[2]}")
        vocab_size = 32000 if version == "v1" else 32768
    else:
        (folder / "tekken.json").write_text(tekken(version, **tokenizer))
        vocab_size = _ORDINARY_TOKENS + _SPECIAL_TOKENS
    sizes = {"dim": 64, "n_layers": 1, "head_dim": 32, "hidden_dim": 128, "n_heads": 2, "n_kv_heads": 2}
    params = sizes | {"norm_eps": 1e-5, "rope_theta": 1e6, "vocab_size": vocab_size} | params
    (folder / "params.json").write_text(json.dumps(params | {"max_position_embeddings": 8192}))
    header = b"{}      "
    (folder / "consolidated.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    return folder


def without_reasoning(body):
    messages = [
        {key: value for key, value in each.items() if key != "reasoning"} for each in body["messages"]
    ]
    return body | {"messages": messages}


def test_every_version_of_the_tokenizer_has_a_case():
    assert {case.partition("-")[0] for case in CASES} == {version.value for version in TokenizerVersion}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_each_tokenizer_gives_vllms_prompts_and_its_family(tmp_path, case):
    (tokenizer, family), version = CASES[case], case.partition("-")[0]
    has_vision = not isinstance(tokenizer, str) or tokenizer.endswith("m1")
    checkpoint(tmp_path, version, tokenizer, **({"vision_encoder": VISION} if has_vision else {}))
    requests = (TEXT_REQUESTS if version == "v1" else REQUESTS) | FORMAT_REQUESTS | {"prefill": PREFILL}
    requests |= IMAGE_REQUESTS if has_vision else {}
    differences = own_grammars(requests)
    if version == "v2":
        differences["parallel_calls"] = Refused("Calls are split into one a turn.", by_vllm="multiple tool")
    for name in ("thinking_on", "thinking_off"):
        differences[name] = Refused("The thinking policy holds for every model.", by_vllm="chat_template")
    if family not in ("mistral", "mistral_large_4"):
        dropped = AsIf("Past reasoning is left out where the format has no place for it.", without_reasoning)
        differences |= dict.fromkeys(requests.keys() & {"past_reasoning", "tool_loop"}, dropped)
    if version == "v15":
        requests |= {"effort": {"messages": [QUESTION], "reasoning_effort": "high"}}
        requests |= {"image_in_result": IMAGE_IN_RESULT}
    with FrontEnds(tmp_path) as front_ends:
        assert front_ends.model.family.name == family
        assert version == "v1" or front_ends.model.warnings == []
        compare(front_ends, requests, differences)
        if has_vision:
            (image,) = front_ends.ours(IMAGE_IN_RESULT).media
            assert image.tensors == front_ends.vllms(IMAGE_REQUESTS["image"]).media[0].tensors
    report = inspect_model(str(tmp_path))
    assert version == "v1" or (f"{family} (detected)" in report and "survives" in report), report


@pytest.fixture(scope="module")
def v13(tmp_path_factory):
    """The template must make no difference. Its text has no control tokens for this tokenizer."""
    folder = checkpoint(tmp_path_factory.mktemp("v13"), "v13", {})
    with FrontEnds(folder, "--chat-template", TEMPLATES / "qwen3.jinja") as front_ends:
        yield front_ends


def test_a_chat_template_is_ignored_as_in_vllm(v13):
    compare(v13, {name: REQUESTS[name] for name in ("system", "tool_loop")})
    (warning,) = v13.model.warnings
    assert warning.startswith("--chat-template has no effect")


def test_reasoning_and_calls_are_read_with_no_flags(v13):
    added, encode = v13.model.vocabulary.added, v13.model.prompts.encode_markup
    tokens = encode('[THINK]Look it up.[/THINK][TOOL_CALLS]weather[ARGS]{"city": "Oslo"}')
    assert [token for token in tokens if token in added.values()] == [
        added[name] for name in (*THINK, "[TOOL_CALLS]", "[ARGS]")
    ]
    reply = v13.server.chat(saying(ids=tokens), tools=TOOLS)
    message = reply["choices"][0]["message"]
    (call,) = message["tool_calls"]
    assert (message["reasoning_content"], message["content"]) == ("Look it up.", None)
    assert call["function"] == {"name": "weather", "arguments": '{"city": "Oslo"}'}
    assert len(call["id"]) == 9
    assert call["id"].isalnum()


def test_a_budget_ends_with_the_control_token(v13):
    model = v13.model
    limit = model.thinking_limits._without_numbers(model.family, has_tools=False)
    assert list(limit.closer) == [model.vocabulary.added["[/THINK]"]]


def test_another_servers_call_ids_are_made_to_fit(v13):
    call = CALLS[0] | {"id": "toolu_01-x"}
    messages = [QUESTION, said("assistant", "", tool_calls=[call]), STEP[1] | {"tool_call_id": call["id"]}]
    ours = v13.ours({"messages": messages, "tools": TOOLS})
    assert ours == v13.vllms({"messages": [QUESTION, *STEP], "tools": TOOLS})


@pytest.mark.slow
def test_voxtral_hears(tmp_path):
    encoder = {"dim": 64, "n_layers": 1, "head_dim": 32, "hidden_dim": 128, "n_heads": 2, "vocab_size": 100}
    encoder |= {"audio_encoding_args": SPECTRUM | {"sampling_rate": 16000}}
    whisper = {"encoder_args": encoder, "downsample_args": {"downsample_factor": 4}}
    checkpoint(tmp_path, "v7", {"audio": True}, multimodal={"whisper_model_args": whisper})
    with FrontEnds(tmp_path) as front_ends:
        compare(front_ends, {"sounds": {"messages": [user(sound(1), sound(3), text("Compare them."))]}})
