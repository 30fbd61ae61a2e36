"""Placeholders for media, in the templates of models that see and in those that take only strings."""

import pytest

from app.prompt import Conversation, HistoryCall, Message, TextPart
from app.prompt.media_placeholders import Placeholders, marked
from tests.prompt.conftest import make_builder
from tests.support.templates import TEMPLATES

QWEN = "<|vision_start|><|image_pad|><|vision_end|>"
# What vLLM's class for the model gives as its placeholder, and what the template writes.
VISION_TEMPLATES = {
    "qwen3_vl": QWEN,
    "gemma3": "<start_of_image>",
    "mistral_medium_3_5": "[IMG]",
    "qwen2_5_vl": QWEN,
    "qwen3_6": QWEN,
    "gemma4": "<|image|>",
    "llava_next": "<image>",
    "lfm2_2_5_vl": "<image>",
    "idefics3": "<image>",
}
SEE = TextPart("See.")


def builder_with(template, placeholder, **options):
    """`placeholder` may have a `{}` for the item's number."""
    placeholders = Placeholders(["image"], lambda _, number: placeholder and placeholder.format(number))
    return make_builder(template, placeholders=placeholders, **options)


def build(builder, *messages, **options):
    return builder.build(Conversation(messages, has_media=True, **options))


def image(number):
    return marked("image", number)


def step(call_id, *result):
    call = HistoryCall("look", {"at": "sea"}, call_id)
    return [Message("assistant", None, tool_calls=[call]), Message("tool", list(result), call_id=call_id)]


@pytest.mark.sampled(9)
@pytest.mark.parametrize("template", VISION_TEMPLATES)
def test_a_vision_template(template, smollm2):
    placeholder = VISION_TEMPLATES[template]
    builder = builder_with(template, placeholder)
    content = [{"type": "image"}, {"type": "text", "text": SEE.text}, {"type": "image"}]
    wanted = smollm2.apply_chat_template(
        [{"role": "user", "content": content}],
        chat_template=(TEMPLATES / f"{template}.jinja").read_text(),
        add_generation_prompt=True,
        tokenize=False,
    )
    for parts_are_lines in (False, True):
        prompt = build(builder, Message("user", [image(1), SEE, image(0)]), parts_are_lines=parts_are_lines)
        assert (prompt.text, prompt.item_order) == (wanted, [1, 0])

    history = [Message("system", "Be brief."), Message("user", [SEE, image(0)]), Message("user", [image(1)])]
    history += [*step("a", TextPart("Shot."), image(2)), *step("b", image(3)), Message("user", [image(4)])]
    prompt = build(builder, *history)
    assert (prompt.text.count(placeholder), prompt.item_order) == (5, [0, 1, 2, 3, 4])
    assert "Shot." in prompt.text and "'type'" not in prompt.text


def test_a_template_of_strings_gets_numbered_placeholders_on_lines_of_their_own():
    builder = builder_with("phi3", "<|image_{}|>")
    prompt = build(builder, Message("user", [image(0), SEE]), *step("a", image(1)))
    assert "<|image_1|>\nSee." in prompt.text and "\n<|image_2|>\n" in prompt.text


def test_a_typed_placeholder_that_is_no_special_token_stays_text(smollm2):
    typed = [TextPart("<|image_1|> and <|ima"), TextPart("ge_1|>"), image(0)]
    prompt = build(builder_with("phi3", "<|image_{}|>"), Message("user", typed))
    assert smollm2.decode(prompt.tokens).count("<|image_1|>") == 1


def test_a_placeholder_that_only_the_template_knows_is_used_in_results():
    template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% elif m.role == 'user' %}"
        "{% for p in m.content %}{{ '<repo_name>' if p.type == 'image' else p.text }}{% endfor %}"
        "{% endif %}|{% endfor %}"
    )
    prompt = build(builder_with(template, None), Message("user", [image(0)]), *step("a", image(1)))
    assert prompt.text.count("<repo_name>") == 2


def test_a_template_that_apologises_for_an_image_gets_the_placeholder():
    template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ p.text or 'No images.' }}{% endfor %}{% endif %}|{% endfor %}"
    )
    assert build(builder_with(template, "<image>"), Message("user", [image(0), SEE])).text == "<image>See.|"
