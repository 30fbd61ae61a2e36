"""A prompt's tail, and a final message that is continued."""

import pytest

from app.prompt import PromptError, prompt_writer
from tests.prompt.samples import ALL_TEMPLATES, EARLIER, chat, say, tool_loop
from tests.support.templates import TEMPLATES


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "llama3_1", "gemma3", "smollm2"])
@pytest.mark.parametrize("prefill", ["The tide is ", "Write <think>"])
def test_continuing_the_final_message(builder_for, smollm2, name, prefill):
    messages = [*EARLIER, say("assistant", prefill)]
    prompt = builder_for(name).build(chat(messages, continue_final_message=True))
    source = (TEMPLATES / f"{name}.jinja").read_text()
    assert prompt.ids == smollm2.apply_chat_template(
        messages, chat_template=source, continue_final_message=True, return_dict=False
    )
    assert prefill.strip() in prompt.tail
    assert "TYPED" not in prompt.tail


def test_a_continued_question_is_not_the_tail(builder_for):
    prompt = builder_for().build(chat(EARLIER, continue_final_message=True))
    assert prompt.text.endswith("TYPED<think>")
    assert prompt.tail == ""


def test_a_typed_special_token_does_not_look_like_one_in_the_tail(builder_for):
    messages = [say("user", "Hi."), say("assistant", "a<|endoftext|>b<")]
    prompt = builder_for().build(chat(messages, continue_final_message=True))
    assert prompt.tail.endswith("assistant\na\ufffd|endoftext|>b<")


def test_calls_cannot_be_continued(builder_for):
    with pytest.raises(PromptError, match="tool calls"):
        builder_for("qwen3").build(chat(tool_loop()[:2], continue_final_message=True))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ALL_TEMPLATES)
def test_the_tail_holds_the_generation_prompt_and_nothing_typed(builder_for, name):
    build = builder_for(name).build
    for messages in (EARLIER, EARLIER[:3], tool_loop(result="TYPED")):
        without = build(chat(messages, add_generation_prompt=False))
        prompt = build(chat(messages))
        assert "TYPED" not in prompt.tail + without.tail
        assert prompt.text.endswith(prompt.tail)
        if prompt.text.startswith(without.text):
            assert prompt.tail.endswith(prompt.text[len(without.text) :])
    assert "<think>" not in build(chat(EARLIER, add_generation_prompt=False)).tail


def test_a_template_that_always_opens_the_block(builder_for):
    builder = builder_for(
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]<think>"
    )
    assert builder.build(chat(EARLIER)).tail == "[assistant]<think>"


@pytest.mark.parametrize("name", ALL_TEMPLATES)
def test_the_last_exchange_gives_the_tail_that_the_whole_history_gives(builder_for, monkeypatch, name):
    build = builder_for(name).build
    histories = [[*EARLIER, *tool_loop()], [*EARLIER[:3], *tool_loop(), *EARLIER[2:]], EARLIER[:3]]
    tails = [build(chat(messages)).tail for messages in histories]
    monkeypatch.setattr(prompt_writer, "_find_tail", prompt_writer._tail_after)
    assert tails == [build(chat(messages)).tail for messages in histories]
