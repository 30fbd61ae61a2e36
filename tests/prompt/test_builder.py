"""The builder's options and errors."""

import pytest

from app.prompt import Conversation, Message, PromptBuilder, PromptError, TextPart
from parsers import get_family
from tests.prompt.samples import call, chat, say, tool_loop
from tests.support.loaded import load
from tests.support.templates import SMOLLM2

HELLO = [say("user", "Hi.")]


@pytest.mark.parametrize(
    "key", ["chat_template", "messages", "tools", "tokenize", "eos_token", "raise_exception"]
)
def test_kwargs_cannot_replace_the_renderers_arguments(builder_for, key):
    with pytest.raises(PromptError, match=key) as caught:
        builder_for().build(chat(HELLO, chat_template_kwargs={key: "x"}))
    assert caught.value.param == f"chat_template_kwargs.{key}"


def test_documents_are_rendered_or_refused(builder_for):
    conversation = chat(HELLO, documents=[{"text": "Almanac"}])
    assert "Almanac" in builder_for("{{ documents }}{{ messages[0].content }}").build(conversation).text
    with pytest.raises(PromptError, match="no documents"):
        builder_for().build(conversation)


def test_deep_nesting_is_refused(builder_for):
    nested = {}
    for _ in range(5000):
        nested = {"a": nested}
    with pytest.raises(PromptError, match="nested too deeply"):
        builder_for().build(chat(tool_loop(nested)))


def test_raw_text_needs_no_template(smollm2):
    builder = PromptBuilder(*load(SMOLLM2), get_family("plain"), template=None)
    assert builder.encode("<|im_start|>a", True) == smollm2.encode("<|im_start|>a")
    assert builder.encode("tide " * 1000, False) == smollm2.encode("tide " * 1000)
    with pytest.raises(PromptError, match="--chat-template"):
        builder.build(chat(HELLO))


@pytest.mark.parametrize("template", ["{{ raise_exception('No.') }}", "{{ '' }}"])
def test_an_error_names_the_field_that_the_messages_came_from(builder_for, template):
    with pytest.raises(PromptError) as caught:
        builder_for(template).build(Conversation([Message("user", "Hi.")], param="input"))
    assert caught.value.param == "input"


def test_parts_that_are_lines_are_joined_even_for_a_template_that_takes_parts(builder_for):
    build = builder_for("qwen3_6").build
    messages = [Message("user", [TextPart("ebb"), TextPart("flow")])]
    assert "ebbflow" in build(Conversation(messages)).text
    assert "ebb\nflow" in build(Conversation(messages, parts_are_lines=True)).text


def test_past_call_ids_are_known_as_sent_and_as_rendered(builder_for):
    builder = builder_for("{% for m in messages %}{{ m | tojson }}{% endfor %}", family="kimi_k2")
    step = say("assistant", None, tool_calls=[call("toolu_1", "{}"), call("functions.tide:7", "{}")])
    prompt = builder.build(chat([*HELLO, step]))
    assert prompt.past_call_ids == {"toolu_1", "functions.tide:0", "functions.tide:7"}
