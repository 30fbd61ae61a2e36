import pytest

from app.prompt import prompt_writer as tail
from app.prompt import prompt_writer as writer
from tests.prompt.samples import ALL_TEMPLATES, EARLIER, chat, tool_loop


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
    monkeypatch.setattr(writer, "find_tail", tail.tail_after)
    assert tails == [build(chat(messages)).tail for messages in histories]
