import pytest

from app.prompt import Conversation, PromptBuilder, PromptError
from parsers import Vocabulary, get_family
from tests.prompt.samples import say, tool_loop

HELLO = [say("user", "Hi.")]


@pytest.mark.parametrize(
    "key", ["chat_template", "messages", "tools", "tokenize", "eos_token", "raise_exception"]
)
def test_kwargs_cannot_replace_the_renderers_arguments(builder_for, key):
    with pytest.raises(PromptError, match=key) as caught:
        builder_for().build(Conversation(HELLO, template_kwargs={key: "x"}))
    assert caught.value.param == f"chat_template_kwargs.{key}"


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (say("user", [{"type": "image_url", "image_url": {"url": "data:,"}}]), "image_url"),
        (say("user", [{"type": "input_audio", "input_audio": {}}]), "input_audio"),
        (say("tool", [{"type": "file", "file": {}}]), "'file'"),
        (say("user", [{"image_url": "data:,"}]), "only text"),
        (say("user", [{"type": ["text"]}]), "only text"),
        (say("assistant", None, audio={"id": "a"}), "audio"),
        (say("user", 7), "string or a list"),
        (say("narrator", "Hi."), "unknown role"),
        (say("assistant", None, tool_calls=[{"function": {}}]), "no function name"),
    ],
)
def test_what_cannot_be_served_is_refused(builder_for, message, reason):
    with pytest.raises(PromptError, match=reason) as caught:
        builder_for().build(Conversation([*HELLO, message]))
    assert caught.value.param.startswith("messages[1]")


def test_documents_are_rendered_or_refused(builder_for):
    conversation = Conversation(HELLO, documents=[{"text": "Almanac"}])
    assert "Almanac" in builder_for("{{ documents }}{{ messages[0].content }}").build(conversation).text
    with pytest.raises(PromptError, match="no documents"):
        builder_for().build(conversation)


def test_deep_nesting_is_refused(builder_for):
    nested = {}
    for _ in range(5000):
        nested = {"a": nested}
    with pytest.raises(PromptError, match="nested too deeply"):
        builder_for().build(Conversation(tool_loop(nested)))


def test_raw_text_needs_no_template(smollm2):
    builder = PromptBuilder(smollm2, Vocabulary.from_tokenizer(smollm2), get_family("plain"), template=None)
    assert builder.encode("<|im_start|>a\ud83e", True) == smollm2.encode("<|im_start|>a\ufffd")
    assert builder.encode("tide " * 1000, False) == smollm2.encode("tide " * 1000)
    with pytest.raises(PromptError, match="--chat-template"):
        builder.build(Conversation(HELLO))
