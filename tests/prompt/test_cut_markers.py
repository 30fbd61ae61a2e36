"""The cases are model-written, some after faults that were reported against other servers."""

import pytest

from tests.prompt.samples import chat, say, tool_loop
from tests.support.templates import TEMPLATES


def answered(answer):
    return [say("user", "Hi."), say("assistant", answer), say("user", "Go on.")]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("qwen3_6", "First: the tag </think> ends it."),
        ("deepseek_r1_distill", "Write <think>, then </think>, then the answer."),
        ("nemotron_3_nano", "The tag <think> opens it."),
        ("gemma4", "It lies between <|channel> and <channel|>, as a rule."),
        ("gptoss", "An answer follows <|channel|>final<|message|> there."),
    ],
)
def test_a_quoted_marker_is_text(builder_for, smollm2, template, text):
    prompt = builder_for(template).build(chat([*answered(text), *tool_loop(result=text, content=text)[1:]]))
    assert prompt.text.replace("\\u003c", "<").count(text) == 3
    assert prompt.ids == smollm2.encode(prompt.text)


def test_reasoning_inside_an_answer_is_left_to_the_template(builder_for, smollm2):
    messages = answered("<think>\nHm.\n</think>\n\nHello.")
    source = (TEMPLATES / "qwen3_6.jinja").read_text()
    expected = smollm2.apply_chat_template(
        messages, chat_template=source, add_generation_prompt=True, return_dict=False
    )
    assert builder_for("qwen3_6").build(chat(messages)).ids == expected


def test_a_quote_after_such_reasoning_is_text(builder_for):
    text = builder_for("qwen3_6").build(chat(answered("<think>Hm.</think>First </think> then."))).text
    assert "assistant\nFirst </think> then." in text


@pytest.mark.parametrize(
    "cut",
    [
        "m.content.split('§§')[-1]",
        "m.content.partition(mark)[0]",
        "raise_exception('no') if '§§' in m.content else m.content",
    ],
)
def test_any_marker_is_found_in_any_role(builder_for, cut):
    template = "{% set mark = '§' ~ '§' %}{% for m in messages %}{{ " + cut + " }}|{% endfor %}"
    messages = [say(role, f"a §§ {role}") for role in ("system", "user", "assistant", "tool")]
    assert (
        builder_for(template).build(chat(messages)).text == "a §§ system|a §§ user|a §§ assistant|a §§ tool|"
    )
