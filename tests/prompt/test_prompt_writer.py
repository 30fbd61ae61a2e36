import pytest

from app.prompt import PromptError
from tests.prompt.samples import EARLIER, chat, say, tool_loop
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
