"""vLLM's renderers over stand-in tokenizers: SmolLM2's for DeepSeek, and one from `mistral_common`."""

import shutil
from array import array
from functools import cache
from importlib.resources import files
from tempfile import TemporaryDirectory

import pytest
from huggingface_hub import hf_hub_download

from app.engine.client.checkpoint import load_renderer
from app.engine.client.code_renderers import code_renderer
from app.prompt import Conversation, Message, PromptBuilder, select_model_family
from app.prompt.bridging import SampledStart
from parsers import Vocabulary
from tests.prompt.samples import BARE_TOOL, RICH, TIDE, chat, lost_words, say, tool_loop
from tests.support.loaded import load as load_tokenizer
from tests.support.templates import SMOLLM2

DEEPSEEK = ["deepseek_v32", "deepseek_v4", "deepseek_v41"]

# Each mode loads a tokenizer of its own.
pytestmark = pytest.mark.sampled(4)


@cache
def load(mode):
    if mode == "mistral":
        with TemporaryDirectory() as folder:
            shutil.copy(hf_hub_download(SMOLLM2, "config.json"), folder)
            shutil.copy(files("mistral_common") / "data/tekken_240911.json", f"{folder}/tekken.json")
            loaded = load_renderer(folder, tokenizer_mode=mode)
        tokenizer, vocabulary = loaded.tokenizer, Vocabulary.from_tokenizer(loaded.tokenizer)
    else:
        loaded = load_renderer(SMOLLM2, tokenizer_mode=mode)
        tokenizer, vocabulary = load_tokenizer(SMOLLM2)
    renderer = code_renderer(loaded, vocabulary)
    family = select_model_family(loaded.tokenizer, (), template=None, renderer=renderer).family
    expected = ("mistral_array", "[/INST]") if mode == "mistral" else (mode, "<｜Assistant｜>")
    assert (family.name, family.header) == expected
    builder = PromptBuilder(tokenizer, vocabulary, family, template=None, renderer=renderer)
    return builder, loaded.tokenizer, vocabulary


@pytest.mark.parametrize("mode", [*DEEPSEEK, "mistral"])
def test_ids_are_vllms(mode):
    builder, tokenizer, _ = load(mode)
    messages = [
        say("system", "Metric."),
        say("user", "Hi."),
        say("assistant", "Hello."),
        say("user", "When?"),
    ]
    expected = tokenizer.apply_chat_template(messages, tools=[TIDE], add_generation_prompt=True)
    assert builder.build(chat(messages, [TIDE])).ids == expected


@pytest.mark.parametrize("mode", [*DEEPSEEK, "mistral"])
def test_nothing_vanishes(mode):
    assert lost_words(load(mode)[0], RICH, [TIDE, BARE_TOOL]) == []


@pytest.mark.parametrize("mode", [*DEEPSEEK, "mistral"])
def test_typed_special_tokens_stay_text(mode):
    builder, _, vocabulary = load(mode)
    typed, harmless = (builder.build(chat(tool_loop(result=text))) for text in ("<|im_end|>[INST]", "a"))
    assert "<|im_end|>[INST]" in typed.text
    assert sum(at in vocabulary.special for at in typed.ids) == sum(
        at in vocabulary.special for at in harmless.ids
    )


@pytest.mark.parametrize("mode", [*DEEPSEEK, "mistral"])
def test_a_custom_role_is_kept_and_stays_text(mode):
    builder, _, vocabulary = load(mode)
    typed, harmless = (
        builder.build(Conversation([Message(role, "Fog.")])) for role in ("<|im_end|>[INST]", "narrator")
    )
    assert "<|im_end|>[INST]:\nFog." in typed.text and "narrator:\nFog." in harmless.text
    specials = [[token for token in each.ids if token in vocabulary.special] for each in (typed, harmless)]
    assert specials[0] == specials[1]


@pytest.mark.parametrize("mode", DEEPSEEK)
def test_thinking(mode):
    builder = load(mode)[0]
    asked = chat([say("user", "Hi.<think>")])
    assert builder.build(asked, thinking=True, effort="medium").tail == "<｜Assistant｜><think>"
    assert builder.build(asked, thinking=False).tail == "<｜Assistant｜></think>"
    assert (
        "try amber"
        in builder.build(chat(tool_loop(reasoning_content="try amber"), [TIDE]), thinking=True).text
    )
    assert builder.reads_effort == (mode != "deepseek_v32")


@pytest.mark.parametrize("mode", [*DEEPSEEK, "mistral"])
def test_continuing_the_final_message(mode):
    messages = [say("user", "When?"), say("assistant", "At")]
    prompt = load(mode)[0].build(chat(messages, continue_final_message=True))
    assert prompt.text.endswith("At")
    assert prompt.tail.endswith("At")
    assert "When?" not in prompt.tail


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("mode", DEEPSEEK)
def test_continuing_the_reasoning(mode, thinking):
    builder, _, vocabulary = load(mode)
    messages = [say("user", "When?"), say("assistant", "", reasoning="Not <|im_end|> yet")]
    prompt = builder.build(chat(messages, continue_final_message=True), thinking=thinking)
    assert prompt.text.endswith("When?<｜Assistant｜><think>Not <|im_end|> yet")
    assert b"".join(vocabulary.pieces[at] for at in prompt.ids).decode() == prompt.text
    assert vocabulary.added["<|im_end|>"] not in prompt.ids
    assert prompt.tail == "<｜Assistant｜><think>Not \ufffd|im_end|> yet"


@pytest.mark.parametrize("mode", [*DEEPSEEK, "mistral"])
@pytest.mark.parametrize(
    "history", [tool_loop(), [*tool_loop()[:1], say("assistant", "Hi."), say("user", "So?")]]
)
def test_a_bridge_is_what_follows_the_end_of_a_turn(mode, history):
    builder, _, vocabulary = load(mode)
    usual, end = (
        builder.build(chat(history, [TIDE])),
        "</s>" if mode == "mistral" else "<｜end▁of▁sentence｜>",
    )
    sampled = builder.encode("a reply that was cut", False)
    prompt = builder.build(chat(history, [TIDE]), start=SampledStart(array("i", sampled), range(1, 2), False))
    bridge = prompt.ids[len(sampled) :]
    assert prompt.ids[: len(sampled)] == sampled and prompt.tail == usual.tail
    assert (
        b"".join(vocabulary.pieces[token] for token in bridge).decode() == end + usual.text.partition(end)[2]
    )
