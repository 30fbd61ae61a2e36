"""Models that take images, and whose prompts a chat template writes."""

import json

import pytest
import transformers
from transformers.models.llama4.processing_llama4 import chat_template as LLAMA4_TEMPLATE
from vllm.renderers.hf import resolve_chat_template

from tests.support.local_server import LocalService
from tests.support.pictures import text, user
from tests.support.templates import SMOLVLM
from tests.system.differential.chat_requests import (
    IMAGE_REQUESTS,
    QUESTION,
    REQUESTS,
    TEMPLATE_REQUESTS,
    TOOLS,
)
from tests.system.differential.comparison import Replaced, compare
from tests.system.differential.front_ends import FrontEnds
from tests.system.differential.made_up import save, template, tokenizer_for_template

ALL = REQUESTS | TEMPLATE_REQUESTS | IMAGE_REQUESTS
WITHOUT_TOOLS = {name: body for name, body in ALL.items() if "tools" not in body}
HERMES = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
SMALL_IMAGES = {"size": {"shortest_edge": 64 * 64, "longest_edge": 256 * 256}}


def ids_of(tokenizer, **tokens):
    return {name: tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}


def text_config(tokenizer):
    return {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}


def qwen_tokenizer(source):
    special = "<|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>"
    tokenizer = tokenizer_for_template(source, "<|im_end|>", HERMES, special)
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    return tokenizer, ids_of(tokenizer, **dict(zip(names, special.split(), strict=True)))


def qwen3_5(folder, name="qwen3_5_think", kind="Qwen3_5"):
    tokenizer, ids = qwen_tokenizer(template(name))
    config = getattr(transformers, f"{kind}Config")(
        architectures=[f"{kind}ForConditionalGeneration"], text_config=text_config(tokenizer), **ids
    )
    images = transformers.Qwen2VLImageProcessor(patch_size=16, **SMALL_IMAGES)
    videos = transformers.Qwen3VLVideoProcessor(**SMALL_IMAGES)
    processor = transformers.Qwen3VLProcessor(images, tokenizer, videos, tokenizer.chat_template)
    return save(folder, config, processor, temperature=0.6, top_k=20)


def qwen3_8(folder):
    return qwen3_5(folder, "qwen3_8")


def qwen3_vl(folder):
    return qwen3_5(folder, "qwen3_vl", "Qwen3VL")


def qwen2_5_vl(folder):
    """As the real one, its tokenizer has the text model's template, and its processor another."""
    tokenizer, ids = qwen_tokenizer(template("qwen2_5"))
    rope = {"rope_type": "default", "mrope_section": [16, 24, 24], "rope_theta": 1e6}
    config = transformers.Qwen2_5_VLConfig(
        architectures=["Qwen2_5_VLForConditionalGeneration"],
        text_config=text_config(tokenizer) | {"rope_parameters": rope},
        **ids,
    )
    images, videos = transformers.Qwen2VLImageProcessor, transformers.Qwen2VLVideoProcessor
    save(
        folder,
        config,
        transformers.Qwen2_5_VLProcessor(images(**SMALL_IMAGES), tokenizer, videos(**SMALL_IMAGES)),
    )
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": template("qwen2_5")}))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template("qwen2_5_vl")}))
    return folder


def gemma3(folder, config_class=transformers.Gemma3Config, architecture="Gemma3ForConditionalGeneration"):
    named = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    # vLLM's processor looks for these runs of newlines, which are tokens in Gemma's vocabulary.
    tokenizer = tokenizer_for_template(
        template("gemma3"), "<end_of_turn>", special="<start_of_turn>", extra_special_tokens=named
    )
    tokenizer.add_tokens(["\n", "\n\n", "\n\n\n", "\n\n\n\n"])
    ids = ids_of(tokenizer, **{f"{name}_index": token for name, token in named.items()})
    config = config_class(architectures=[architecture], text_config=text_config(tokenizer), **ids)
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(), tokenizer, template("gemma3")
    )
    return save(folder, config, processor, top_k=64)


def gemma4(folder):
    named = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    named |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    pairs = (f"<|{name}> <{name}|>" for name in ("turn", "channel", "tool", "tool_call", "tool_response"))
    special = " ".join([*pairs, '<|"|> <|video|>'])
    tokenizer = tokenizer_for_template(
        template("gemma4"), "<turn|>", special=special, extra_special_tokens=named, pad_token="<pad>"
    )
    ids = {f"{name}_id": token for name, token in named.items() if name != "eoa_token"}
    config = transformers.Gemma4Config(
        architectures=["Gemma4ForConditionalGeneration"],
        text_config=text_config(tokenizer),
        vision_config={"default_output_length": 280},
        **ids_of(tokenizer, video_token_id="<|video|>", **ids),
    )
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
        template("gemma4"),
    )
    ends = tokenizer.convert_tokens_to_ids(["<turn|>", "<|tool_response>"])
    return save(folder, config, processor, eos_token_id=ends, top_k=64)


def llama4(folder):
    special = "<|image_start|> <|image_end|> <|patch|> <|tile_x_separator|> <|tile_y_separator|>"
    tokenizer = tokenizer_for_template(LLAMA4_TEMPLATE, "<|eot|>", special=special)
    config = transformers.Llama4Config(
        architectures=["Llama4ForConditionalGeneration"],
        text_config=text_config(tokenizer),
        vision_config={"image_size": 336},
        **ids_of(
            tokenizer,
            boi_token_index="<|image_start|>",
            eoi_token_index="<|image_end|>",
            image_token_index="<|patch|>",
        ),
    )
    return save(folder, config, transformers.Llama4Processor(transformers.Llama4ImageProcessor(), tokenizer))


def llava(folder):
    """Its image token lies past the text model's vocabulary."""
    tokenizer = tokenizer_for_template(template("llava_next"), "</s>")
    language = text_config(tokenizer) | {"model_type": "llama", "max_position_embeddings": 4096}
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    config = transformers.LlavaConfig(
        architectures=["LlavaForConditionalGeneration"],
        text_config=language,
        image_token_index=language["vocab_size"],
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336)
    processor = transformers.LlavaProcessor(
        images, tokenizer, 14, "default", template("llava_next"), num_additional_image_tokens=1
    )
    return save(folder, config, processor)


def paligemma(folder):
    """It has no template, so vLLM supplies one."""
    tokenizer = tokenizer_for_template("", "<eos>", special="<image>")
    tokenizer.chat_template = None
    tokenizer.add_tokens(["\n"])
    processor = transformers.PaliGemmaProcessor(
        transformers.SiglipImageProcessor(image_seq_length=256), tokenizer
    )
    config = transformers.PaliGemmaConfig(
        architectures=["PaliGemmaForConditionalGeneration"],
        text_config=text_config(tokenizer) | {"model_type": "gemma"},
        **ids_of(tokenizer, image_token_index="<image>"),
    )
    return save(folder, config, processor)


LLAMA4_TOOLS = Replaced(
    "With tools, the template would print the first question's parts as Python does.",
    repr([text(QUESTION["content"])]),
    QUESTION["content"],
)
EMPTY_PART = Replaced(
    "Empty content beside calls is no content. vLLM makes a part of it, which gets a line of its own.",
    "assistant\n\n<tool_call>",
    "assistant\n<tool_call>",
)
WITH_EMPTY_CONTENT = [
    "tool_loop",
    "parallel_calls",
    "after_tool_loop",
    "result_in_parts",
    "arguments_encoded_anew",
]
ONE_QUESTION = {name: ALL[name] for name in ("plain", "image")}
ONE_QUESTION["image_last"] = {"messages": [user(*reversed(ALL["image"]["messages"][0]["content"]))]}
CASES = [
    (qwen3_vl, "hermes", ALL, dict.fromkeys(WITH_EMPTY_CONTENT, EMPTY_PART)),
    (qwen3_5, "qwen_xml", ALL, {}),
    (qwen3_8, "qwen_xml", ALL, {}),
    (qwen2_5_vl, "hermes", ALL, {}),
    (gemma3, "plain", WITHOUT_TOOLS, {}),
    (gemma4, "gemma4", ALL, {}),
    (llama4, "derived", ALL, dict.fromkeys(ALL.keys() - WITHOUT_TOOLS.keys(), LLAMA4_TOOLS)),
    (llava, "plain", WITHOUT_TOOLS, {}),
    (paligemma, "plain", ONE_QUESTION, {}),
]


@pytest.mark.sampled(9)
@pytest.mark.parametrize(
    ("write", "family", "requests", "differences"), CASES, ids=[case[0].__name__ for case in CASES]
)
def test_a_family(tmp_path, write, family, requests, differences):
    with FrontEnds(write(tmp_path)) as front_ends:
        assert "image" in front_ends.model.input_modalities, front_ends.model.warnings
        compare(front_ends, requests, differences)
        assert front_ends.model.family.name == family


@pytest.mark.slow
def test_a_real_checkpoint():
    with FrontEnds(SMOLVLM) as front_ends:
        compare(front_ends, WITHOUT_TOOLS)
        assert front_ends.model.family.name == "plain"


@pytest.mark.slow
def test_llama_4_takes_an_image_beside_tools(tmp_path):
    with FrontEnds(llama4(tmp_path)) as front_ends:
        sent = front_ends.ours(IMAGE_REQUESTS["image"] | {"tools": TOOLS})
        (expected,) = front_ends.vllms(IMAGE_REQUESTS["image"]).media
        assert [item.tensors for item in sent.media] == [expected.tensors]
        assert "<|image_end|>\nWhat is this?<|eot|>" in front_ends.model.decode(sent.ids)


@pytest.mark.slow
def test_a_template_that_gets_strings(tmp_path):
    """An image stays where it was sent. Without --interleave-mm-strings vLLM would move it to the front."""
    flags = ("--chat-template-content-format", "string")
    with FrontEnds(qwen3_5(tmp_path), *flags, interleave_mm_strings=True) as front_ends:
        compare(front_ends, ALL | ONE_QUESTION)


@pytest.mark.slow
def test_vllms_template_replaces_that_of_shieldgemma_2(tmp_path):
    """It classifies, so it takes no chat request."""
    gemma3(tmp_path, transformers.ShieldGemma2Config, "ShieldGemma2ForImageClassification")
    service = LocalService(model=str(tmp_path))
    tokenizer = service.model.checkpoint.tokenizer
    expected = resolve_chat_template(tokenizer, None, None, model_config=service.config.model_config)
    assert service.model.template == expected != tokenizer.chat_template
