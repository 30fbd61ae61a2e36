"""vLLM's renderers over stand-in tokenizers: SmolLM2's for DeepSeek, and one from `mistral_common`."""

import shutil
from functools import cache
from importlib.resources import files
from tempfile import TemporaryDirectory

import pytest
from huggingface_hub import hf_hub_download

from app.engine.renderers import code_renderer, load_renderer
from app.prompt import Conversation, PromptBuilder
from parsers import Vocabulary, get_family
from tests.prompt.samples import BARE_TOOL, RICH, TIDE, lost_words, say, tool_loop
from tests.support.templates import SMOLLM2

DEEPSEEK = ["deepseek_v32", "deepseek_v4", "deepseek_v41"]


@cache
def load(mode):
    if mode == "mistral":
        with TemporaryDirectory() as folder:
            shutil.copy(hf_hub_download(SMOLLM2, "config.json"), folder)
            shutil.copy(files("mistral_common") / "data/tekken_240911.json", f"{folder}/tekken.json")
            loaded = load_renderer(folder, tokenizer_mode=mode)
    else:
        loaded = load_renderer(SMOLLM2, tokenizer_mode=mode)
    vocabulary = Vocabulary.from_tokenizer(loaded.tokenizer)
    renderer = code_renderer(loaded, vocabulary)
    builder = PromptBuilder(loaded.tokenizer, vocabulary, get_family(mode), template=None, renderer=renderer)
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
    assert builder.build(Conversation(messages, [TIDE])).ids == expected


@pytest.mark.parametrize("mode", [*DEEPSEEK, "mistral"])
def test_nothing_vanishes(mode):
    assert lost_words(load(mode)[0], RICH, [TIDE, BARE_TOOL]) == []


@pytest.mark.parametrize("mode", [*DEEPSEEK, "mistral"])
def test_typed_special_tokens_stay_text(mode):
    builder, _, vocabulary = load(mode)
    typed, harmless = (
        builder.build(Conversation(tool_loop(result=text))) for text in ("<|im_end|>[INST]", "a")
    )
    assert "<|im_end|>[INST]" in typed.text
    assert sum(at in vocabulary.special for at in typed.ids) == sum(
        at in vocabulary.special for at in harmless.ids
    )


@pytest.mark.parametrize("mode", DEEPSEEK)
def test_thinking(mode):
    builder = load(mode)[0]
    asked = Conversation([say("user", "Hi.<think>")])
    assert builder.build(asked, thinking=True, effort="medium").tail == "<｜Assistant｜><think>"
    assert builder.build(asked, thinking=False).tail == "<｜Assistant｜></think>"
    assert (
        "try amber"
        in builder.build(Conversation(tool_loop(reasoning_content="try amber"), [TIDE]), thinking=True).text
    )
    assert builder.reads_effort == (mode != "deepseek_v32")


@pytest.mark.parametrize("mode", [*DEEPSEEK, "mistral"])
def test_continuing_the_final_message(mode):
    messages = [say("user", "When?"), say("assistant", "At")]
    prompt = load(mode)[0].build(Conversation(messages, continue_final_message=True))
    assert prompt.text.endswith("At")
    assert prompt.tail.endswith("At")
    assert "When?" not in prompt.tail
