"""Each of vLLM's tokenizer modes and renderers, apart from plain `hf` and Mistral's, on its own architecture.

vLLM takes ten seconds to examine an architecture for the first time, so those cases are slow.
"""

import io
import json
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import sentencepiece
import transformers
from PIL import Image
from tokenizers import Tokenizer
from vllm import ModelRegistry
from vllm.config import ModelConfig
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.renderers import inkling_encoding
from vllm.renderers.hf import HfRenderer
from vllm.renderers.registry import RENDERER_REGISTRY
from vllm.tokenizers.ergo import CONTROL_PIECES
from vllm.tokenizers.registry import TokenizerRegistry
from vllm.transformers_utils.configs.alpamayo2_super import Alpamayo2SuperConfig
from vllm.transformers_utils.configs.deepseek_v41 import DeepseekV41Config
from vllm.transformers_utils.configs.hy_v4 import HYV4VLConfig
from vllm.transformers_utils.configs.kimi_k3 import KimiK3Config
from vllm.transformers_utils.processors.hy_v4 import HYV4VLImageProcessor, HYV4VLVideoProcessor

from app.cli.inspection import inspect_model
from app.engine import model_support
from app.errors import StartupError
from tests.media.test_other_models import video_of, video_part
from tests.support.pictures import chat_image, saved, text, user
from tests.support.templates import SMOLLM2
from tests.system.differential import native_encoders
from tests.system.differential.chat_requests import (
    IMAGE_REQUESTS,
    QUESTION,
    REQUESTS,
    TEXT_REQUESTS,
    WIDE,
)
from tests.system.differential.code_requests import (
    CHOICE_REQUESTS,
    FORMAT_REQUESTS,
    IMAGE_IN_RESULT,
    PREFILL,
    own_grammars,
    sound,
)
from tests.system.differential.comparison import AsIf, Refused, compare
from tests.system.differential.front_ends import FrontEnds
from tests.system.differential.made_up import save, template, tokenizer_with

ALL_TEXT = REQUESTS | CHOICE_REQUESTS | FORMAT_REQUESTS
ALL_IMAGES = IMAGE_REQUESTS | {"image_in_result": IMAGE_IN_RESULT}
# Kimi K3 and Inkling 2 have backgrounds of their own, but vLLM's cache hands them such an image on white.
_GLASS = Image.new("RGBA", (300, 280), (200, 0, 0, 90))
TRANSPARENT = {"messages": [user(chat_image(saved(_GLASS)), chat_image(saved(_GLASS.quantize())))]}
# The function below that makes a checkpoint for each mode, and compares its prompts.
CASES = {}


def case(*modes):
    def register(function):
        CASES.update(dict.fromkeys(modes, function))
        return function

    return register


def with_ids(tokenizer, fixed):
    """The tokenizer with further special tokens, at the ids that a model's code takes for granted."""
    file = json.loads(tokenizer.backend_tokenizer.to_str())
    file["model"]["vocab"] |= {token["content"]: token["id"] for token in file["added_tokens"]} | fixed
    backend = Tokenizer.from_str(json.dumps(file))
    backend.add_special_tokens(list(fixed))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **tokenizer.special_tokens_map)


def with_remote_code(folder, name):
    shutil.copy(native_encoders.__file__, folder)
    path = folder / "tokenizer_config.json"
    own = {"auto_map": {"AutoTokenizer": [None, f"native_encoders.{name}"]}, "tokenizer_class": name}
    path.write_text(json.dumps(json.loads(path.read_text()) | own))


@contextmanager
def registered(model_class):
    with mock.patch.dict(ModelRegistry.models):
        ModelRegistry.register_model(model_class.__name__, model_class)
        yield


def check(front_ends, mode, family, requests, differences=None):
    assert model_support.renderer_mode(front_ends.server.core.config.model_config) == mode
    assert (front_ends.model.family.name, front_ends.model.warnings) == (family, [])
    compare(front_ends, requests, own_grammars(requests) | (differences or {}))


def assert_continues(front_ends):
    """A prefill ends the prompt, though vLLM refuses it or closes the message."""
    assert front_ends.model.decode(front_ends.ours(PREFILL).ids).endswith(PREFILL["messages"][-1]["content"])


def assert_typed_placeholder_stays_text(front_ends, placeholder):
    plain, typed = (front_ends.ours({"messages": [user(text(each), WIDE)]}) for each in ("a", placeholder))
    after = [sent.ids[sent.media[0].offset + sent.media[0].length :] for sent in (plain, typed)]
    assert after[0] == after[1]


@case("deepseek_v32", "deepseek_v4", "deepseek_v41")
def deepseek(folder, mode):
    added = "<｜User｜> <｜Assistant｜> <think> </think> ｜DSML｜"
    tokenizer = tokenizer_with("<｜begin▁of▁sentence｜>", added, eos_token="<｜end▁of▁sentence｜>")
    spans = {f"<|place_holder_mm_span_{431 + index:04}|>": 129257 + index for index in range(5)}
    tokenizer = with_ids(tokenizer, spans | {"<｜deepseek_image｜>": 129264})
    tokenizer.chat_template = template("deepseekv3")  # vLLM's code wins over it.
    requests = ALL_TEXT | ALL_IMAGES
    if mode == "deepseek_v32":
        config, requests = transformers.DeepseekV32Config(architectures=["DeepseekV32ForCausalLM"]), ALL_TEXT
    elif mode == "deepseek_v4":
        vision = DeepseekV41Config(vision_config={"num_hidden_layers": 1}).to_dict()
        vision = {name: value for name, value in vision.items() if name.startswith("vision_")}
        config = transformers.DeepseekV4Config(architectures=["DeepseekV4ForConditionalGeneration"], **vision)
    else:
        config = DeepseekV41Config(architectures=["DeepseekV41ForCausalLM"])
    save(folder, config, tokenizer)
    if mode == "deepseek_v41":  # Its class flattens these two, and wouldn't save them.
        sizes = transformers.DeepseekV4Config().to_dict()
        sizes = {name: value for name, value in sizes.items() if type(value) in (int, float)}
        nested = {"model_type": mode, "text_config": sizes, "vision_config": {"num_hidden_layers": 1}}
        (folder / "config.json").write_text(json.dumps(nested | {"architectures": config.architectures}))
    differences = {}
    if mode == "deepseek_v4":
        differences["image_in_result"] = Refused("The item's placeholder is written.", by_vllm="replacement")
    else:
        requests = requests | {"prefill": PREFILL}
    with FrontEnds(folder) as front_ends:
        check(front_ends, mode, mode, requests, differences)
        if mode == "deepseek_v4":
            assert len(front_ends.ours(IMAGE_IN_RESULT).media) == 1
        if mode != "deepseek_v32":
            front_ends.server.post("/v1/completions", prompt="def f(", suffix="return x")
            sent = front_ends.model.decode(list(front_ends.server.core.stub.received[-1].prompt_token_ids))
            assert sent == "<｜fim▁begin｜>def f(<｜fim▁hole｜>return x<｜fim▁end｜>"
            assert_typed_placeholder_stays_text(front_ends, "<｜deepseek_image｜>")
    assert "written by vLLM's code" in inspect_model(str(folder))


@case("kimi_k3")
def kimi_k3(folder, mode):
    special = "<|open|> <|close|> <|sep|> <|media_begin|> <|media_content|> <|media_pad|> <|media_end|>"
    tokenizer = tokenizer_with(special, eos_token="<|end_of_msg|>")
    save(folder, KimiK3Config(architectures=["KimiK3ForConditionalGeneration"]), tokenizer)
    with_remote_code(folder, "KimiK3Tokenizer")
    board = {"pattern": "chessboard", "chessboard_square_size": 8, "chessboard_square_on_top_left": True}
    board |= {"chessboard_white_value": 255, "chessboard_gray_value": 180}
    settings = {"patch_size": 14, "merge_kernel_size": 2, "temporal_merge_kernel_size": 4}
    settings |= {"in_patch_limit": 256, "patch_limit_on_one_side": 32, "fixed_output_tokens": None}
    settings |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    settings |= {"transparent_bg_config": board, "transparent_bg_fill_stage": "after_resize"}
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": settings}))
    requests = {"transparent": TRANSPARENT, "effort": {"messages": [QUESTION], "reasoning_effort": "low"}}
    with FrontEnds(folder, trust_remote_code=True) as front_ends:
        check(front_ends, mode, "kimi_k3", ALL_TEXT | ALL_IMAGES | requests)
        assert_continues(front_ends)
        assert_typed_placeholder_stays_text(front_ends, "<|kimi_image_placeholder|>")


@case("inkling")
def inkling(folder, mode):
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.models.inkling2 import processing as inkling2
    from vllm.models.inkling2.configs import Inkling2MMConfig

    fixed = {"<|content_image|>": 200005, "<|content_audio_input|>": 200020}
    fixed |= {"<|unused_200053|>": 200053, "<|unused_200054|>": 200054}
    special = " ".join(name for name in inkling_encoding.SPECIAL_TOKEN_SPELLINGS if name not in fixed)
    tokenizer = with_ids(
        tokenizer_with(special, eos_token=inkling_encoding.CONTENT_MODEL_END_SAMPLING), fixed
    )
    tower = {"decoder_dmodel": 64}
    config = transformers.InklingConfig(
        architectures=["InklingForConditionalGeneration"], vision_config=tower, audio_config=dict(tower)
    )
    parts = transformers.InklingFeatureExtractor(), transformers.InklingImageProcessor(), tokenizer
    save(folder / "first", config, transformers.InklingProcessor(*parts))
    off = AsIf(
        "Thinking is turned off as the model reads it.", lambda body: body | {"reasoning_effort": "none"}
    )
    sounds = {"sounds": {"messages": [user(sound(1), WIDE, sound(2), text("Which fits?"))]}}
    with FrontEnds(folder / "first") as front_ends:
        check(front_ends, mode, "inkling", ALL_TEXT | ALL_IMAGES | sounds, {"thinking_off": off})
        assert_continues(front_ends)
        assert_typed_placeholder_stays_text(front_ends, "<|content_image|>")

    # Inkling 2's class can't be imported without a GPU, but its processor can.
    @MULTIMODAL_REGISTRY.register_processor(
        inkling2.Inkling2MultiModalProcessor,
        info=inkling2.Inkling2ProcessingInfo,
        dummy_inputs=inkling2.Inkling2DummyInputsBuilder,
    )
    class Inkling2ForConditionalGeneration(LlamaForCausalLM, SupportsMultiModal):
        @classmethod
        def get_placeholder_str(cls, modality, number):
            return inkling2.IMAGE_PLACEHOLDER

    config = Inkling2MMConfig(architectures=[Inkling2ForConditionalGeneration.__name__])
    save(folder / "second", config, tokenizer)
    with registered(Inkling2ForConditionalGeneration), FrontEnds(folder / "second") as front_ends:
        requests = ALL_TEXT | ALL_IMAGES | {"prefill": PREFILL, "transparent": TRANSPARENT}
        check(front_ends, mode, "inkling", requests, {"thinking_off": off})


def qwen_vl(folder, config_of, chat_template=None):
    special = "<|endoftext|> <|im_start|> <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>"
    added = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
    tokenizer = tokenizer_with(special, added, chat_template, eos_token="<|im_end|>")
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start"}
    names |= {"vision_end": "vision_end"}
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{names[name]}|>") for name in names}
    sizes = {"patch_size": 16, "size": {"shortest_edge": 64 * 64, "longest_edge": 256 * 256}}
    images, videos = transformers.Qwen2VLImageProcessor(**sizes), transformers.Qwen3VLVideoProcessor(**sizes)
    processor = transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=chat_template)
    save(folder, config_of(**ids), processor)


@case("qwen4")
def qwen4(folder, mode):
    architectures = ["Qwen4MoeForConditionalGeneration"]
    qwen_vl(folder, lambda **ids: transformers.Qwen4ExpConfig(architectures=architectures, **ids))
    with_remote_code(folder, "Qwen4Tokenizer")
    with FrontEnds(folder, trust_remote_code=True) as front_ends:
        video = {"messages": [user(video_part(video_of(folder, (96, 64))), WIDE, text("Which moves?"))]}
        compare(front_ends, {"video": video})
        prefill = Refused("A prefill is continued for every model.", by_vllm="continuing")
        check(
            front_ends, mode, "qwen_xml", ALL_TEXT | ALL_IMAGES | {"prefill": PREFILL}, {"prefill": prefill}
        )
        assert_continues(front_ends)


@case("alpamayo2_super")
def alpamayo(folder, mode):
    qwen_vl(
        folder,
        lambda **ids: Alpamayo2SuperConfig(architectures=["Alpamayo2Super"], **ids),
        template("qwen3_vl"),
    )
    # Its tokenizer adds the tokens of a trajectory as it is loaded.
    trajectory = {"trajectory": {"messages": [user(WIDE, text("<i7><i1200> Where next?"))]}}
    with FrontEnds(folder) as front_ends:
        check(front_ends, mode, "hermes", TEXT_REQUESTS | IMAGE_REQUESTS | trajectory)


@case("hy_v4")
def hy_v4(folder, mode):
    names = ("image_start", "image_end", "image", "image_newline", "video_start", "video_end", "video")
    named = {f"{name}_token": f"<|{name}|>" for name in names}
    # As the model's own, this template renders only the text of a list of parts.
    source = "{% for m in messages %}<|{{ m.role }}|>{% if m.content is string %}{{ m.content }}{% else %}"
    source += "{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}{% endfor %}<|assistant|>"
    special = "<|system|> <|user|> <|assistant|>"
    tokenizer = tokenizer_with(special, "", source, eos_token="<|end|>", extra_special_tokens=named)
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()}
    config = HYV4VLConfig(architectures=["HYV4VLForConditionalGeneration"], **ids)
    save(folder, config, tokenizer, HYV4VLImageProcessor(), HYV4VLVideoProcessor())
    # Without a GPU vLLM would take a stub for the model's class.
    from vllm.models.hy_v4.common.vl_model import HYV4VLForConditionalGeneration as model_class

    with registered(model_class), FrontEnds(folder) as front_ends:
        compare(front_ends, TEXT_REQUESTS | IMAGE_REQUESTS)


@case("glm5_next")
def glm5_next(folder, mode):
    special = "[gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>"
    added = "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>"
    tokenizer = tokenizer_with(special, added, template("glm4moe"), eos_token="<|endoftext|>")
    save(folder, transformers.Glm4MoeConfig(architectures=["Glm4MoeForCausalLM"]), tokenizer)
    # No architecture has this mode by default. It is another name for `hf`.
    with FrontEnds(folder, tokenizer_mode=mode) as front_ends:
        check(front_ends, mode, "glm45", REQUESTS)


@case("ergo")
def ergo(folder, mode):
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=io.StringIO(Path(native_encoders.__file__).read_text()),
            model_writer=file,
            model_type="bpe",
            vocab_size=600,
            control_symbols=list(CONTROL_PIECES),
            byte_fallback=True,
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    save(folder, transformers.ErgoConfig(architectures=["ErgoForCausalLM"], vocab_size=600))
    with FrontEnds(folder) as front_ends:
        check(front_ends, mode, "ergo", ALL_TEXT | {"prefill": PREFILL})
    assert "survives" in inspect_model(str(folder))


@case("cohere")
def cohere(folder, mode):
    pairs = ("THINKING", "ACTION", "RESPONSE", "TEXT", "TOOL_RESULT")
    added = " ".join(f"<|{side}_{name}|>" for name in pairs for side in ("START", "END"))
    special = "<BOS_TOKEN> <|START_OF_TURN_TOKEN|> <|SYSTEM_TOKEN|> <|USER_TOKEN|> <|CHATBOT_TOKEN|>"
    tokenizer = tokenizer_with(special, added, template("cohere2"), eos_token="<|END_OF_TURN_TOKEN|>")
    save(folder, transformers.Cohere2Config(architectures=["Cohere2ForCausalLM"]), tokenizer)
    documents = {"documents": {"messages": [QUESTION], "documents": [{"title": "Tromsø", "text": "Cold."}]}}
    own_template = "{% for message in messages %}<|USER_TOKEN|>{{ message.content[0].data }}{% endfor %}"
    for flags, requests in (
        ((), ALL_TEXT | documents),
        (("--cohere-format", "cmd3"), ALL_TEXT | documents),
        (("--chat-template", own_template), {"plain": REQUESTS["plain"]}),
    ):
        with FrontEnds(folder, *flags, tokenizer_mode=mode) as front_ends:
            check(front_ends, mode, "cohere", requests)


@pytest.mark.slow
@pytest.mark.parametrize("mode", CASES)
def test_the_prompts_are_vllms(tmp_path, mode):
    CASES[mode](tmp_path, mode)


def test_every_mode_has_a_place():
    modes = RENDERER_REGISTRY.renderers.keys() | TokenizerRegistry.tokenizers.keys()
    # The first two have files of their own.
    assert modes == {"hf", "mistral", *CASES, *model_support.UNSERVED_MODES}
    for mode in modes - model_support.UNSERVED_MODES.keys():
        model_support.rendering_code(RENDERER_REGISTRY.load_renderer_cls(mode))


class PlugInRenderer(HfRenderer):
    pass


@pytest.mark.parametrize("mode", ["hf", "plug_in"])
def test_an_unknown_renderer_stops_the_start(mode):
    entry = {mode: (__name__, PlugInRenderer.__name__)}
    with (
        mock.patch.dict(RENDERER_REGISTRY.renderers, entry),
        pytest.raises(StartupError, match="PlugInRenderer"),
    ):
        model_support.check_model(ModelConfig(SMOLLM2, tokenizer_mode=mode))
