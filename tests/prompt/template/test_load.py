import copy

import pytest

from app.prompt import PromptBuilder, PromptError, load_template
from parsers import Vocabulary, get_family
from tests.prompt.samples import TIDE, chat, say

SOURCE = "{% for m in messages %}\n{{ m.content }} é\n{% endfor %}\n"


def test_a_file_with_a_bom_and_crlf_is_like_a_clean_one(smollm2, tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_bytes(SOURCE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_template(smollm2, str(path)) == load_template(smollm2, SOURCE) == SOURCE


@pytest.mark.parametrize(
    ("content", "reason"), [(None, "No such file"), (b"\xff\xfe", "UTF-8"), (b"", "empty")]
)
def test_a_file_that_cannot_be_used_is_named_in_one_line(smollm2, tmp_path, content, reason):
    path = tmp_path / "chat.jinja"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(PromptError, match=reason) as caught:
        load_template(smollm2, str(path))
    assert str(path) in caught.value.message
    assert "\n" not in caught.value.message


def test_named_templates_are_chosen_as_transformers_does(smollm2):
    tokenizer = copy.copy(smollm2)
    tokenizer.chat_template = {"default": SOURCE, "tool_use": "{{ tools | tojson }}" + SOURCE}
    vocabulary, template = Vocabulary.from_tokenizer(tokenizer), load_template(tokenizer, None)
    builder = PromptBuilder(tokenizer, vocabulary, get_family("plain"), template=template)
    messages = [say("user", "Hi.")]
    for tools in (None, [TIDE]):
        expected = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
        assert builder.build(chat(messages, tools)).text == expected
