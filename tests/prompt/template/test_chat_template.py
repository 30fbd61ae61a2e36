"""Where nothing has to be adapted, the prompt is the one that transformers makes."""

import copy
import random

import pytest

from app.prompt import PromptBuilder, PromptError, load_template
from parsers import Vocabulary, get_family
from tests.prompt.samples import ALL_TEMPLATES, TIDE, call, chat, noise, parts, say
from tests.support.templates import SMOLLM2, SMOLLM3, template_path


def fitting_history(rng, capabilities):
    """A conversation that uses only what the template can render."""

    def message(role):
        text = f"x{noise(rng)}"
        if role == "assistant":
            # A template would cut the answer at these.
            text = text.replace("think>", "")
        as_parts = role not in capabilities.string_roles or (
            role in capabilities.parts_roles and rng.random() < 0.3
        )
        return say(role, parts(text) if as_parts else text)

    messages = [message("system")] if capabilities.system and rng.random() < 0.5 else []
    for _ in range(rng.randint(0, 2)):
        messages += [message("user"), {**message("assistant"), "reasoning_content": noise(rng)}]
    messages.append(message("user"))
    if capabilities.arguments and capabilities.blank_content != {"content": None} and rng.random() < 0.5:
        arguments = '{"port": "Brest"}' if capabilities.arguments.name == "TEXT" else {"port": noise(rng)}
        messages.append(say("assistant", "", tool_calls=[call("functions.tide:0", arguments)]))
        messages.append({**message("tool"), "name": "tide", "tool_call_id": "functions.tide:0"})
    return messages, [TIDE] if capabilities.tools and rng.random() < 0.5 else None


def assert_as_transformers(builder, tokenizer, source, rng):
    messages, tools = fitting_history(rng, builder.capabilities)
    thinking, generate = rng.choice([None, True, False]), rng.random() < 0.8
    prompt = builder.build(chat(messages, tools, add_generation_prompt=generate), thinking=thinking)
    options = {"tools": tools, "chat_template": source, "add_generation_prompt": generate}
    options |= builder.thinking_variables(thinking)
    assert prompt.text == tokenizer.apply_chat_template(messages, tokenize=False, **options)
    assert prompt.ids == tokenizer.apply_chat_template(messages, return_dict=False, **options)
    assert prompt.text.endswith(prompt.tail)


@pytest.mark.sampled(10)
@pytest.mark.parametrize("name", ALL_TEMPLATES)
def test_trl_templates(builder_for, smollm2, name):
    rng = random.Random(name)
    for _ in range(8):
        assert_as_transformers(builder_for(name), smollm2, template_path(name).read_text(), rng)


@pytest.mark.parametrize("model", [SMOLLM2, SMOLLM3])
def test_the_models_own_templates(builder_for, smollm2, smollm3, model):
    rng = random.Random(1)
    for _ in range(200):
        assert_as_transformers(builder_for(model=model), smollm2 if model == SMOLLM2 else smollm3, None, rng)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ raise_exception('Ask nicely.') }}", "Ask nicely."),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ nothing.here }}", "'nothing' is undefined"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ '' }}", "empty prompt"),
        ("{% for %}", "not valid Jinja: line 1"),
        ("{{ 1 | nonesuch }}", "No filter named 'nonesuch'"),
    ],
)
def test_any_failure_is_a_prompt_error(builder_for, source, reason):
    with pytest.raises(PromptError, match=reason):
        builder_for(source).build(chat([say("user", "Hi.")]))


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
