"""The cases are model-written, some after faults that were reported against other servers."""

from tests.prompt.samples import TIDE, chat, say, tool_loop

# It prints the system message with the last question, and only if no message follows that.
SYSTEM_LAST = (
    "{% for m in messages if m.role != 'system' %}"
    "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}{{ messages[0].content }}\n\n"
    "{% endif %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function|tojson }}{% endfor %}|{% endfor %}"
)


def texts(builder, *histories):
    return [builder.build(chat(messages, [TIDE])).text for messages in histories]


def test_the_system_message_survives_when_a_result_comes_last(builder_for):
    messages = [say("system", "HOUSE-RULES"), say("user", "Hi."), say("assistant", "Hello."), *tool_loop()]
    asked, stepped = texts(builder_for(SYSTEM_LAST), messages[:4], messages)
    assert stepped.count("HOUSE-RULES") == 1
    assert stepped.startswith(asked)


def test_late_instructions_become_a_note_in_their_place(builder_for):
    earlier = [say("developer", "Metric."), say("user", "Hi.")]
    later = [*earlier, say("assistant", "Hello."), say("system", "Brief."), say("user", "Far?")]
    before, after = texts(builder_for("qwen3_6"), earlier, later)
    assert after.startswith(before.removesuffix("<think>\n"))
    assert "Hello.<|im_end|>\n<|im_start|>user\n<system_message>\nBrief.\n</system_message>" in after


def test_a_note_joins_a_result_where_a_user_message_would_drop_the_reasoning(builder_for):
    (text,) = texts(builder_for("qwen3_6"), [*tool_loop(reasoning="try amber"), say("system", "Brief.")])
    assert "try amber" in text
    assert "high at noon\n\n<system_message>\nBrief.\n</system_message>\n</tool_response>" in text


def test_a_template_that_gathers_system_messages_at_the_front_gets_a_note(builder_for):
    messages = [say("user", "Hi."), say("assistant", "Hello."), say("system", "Brief."), say("user", "Far?")]
    (text,) = texts(builder_for("deepseekv3"), messages)
    assert text.index("Hello.") < text.index("Brief.") < text.index("Far?")


def test_a_template_that_takes_a_late_system_message_gets_it(builder_for):
    (text,) = texts(builder_for("qwen3"), [say("user", "Hi."), say("system", "Brief.")])
    assert "Hi.<|im_end|>\n<|im_start|>system\nBrief.<|im_end|>" in text
