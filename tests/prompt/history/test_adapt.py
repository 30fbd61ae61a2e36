"""What a template can't render is adapted, and nothing else."""

import json
import re

import pytest

from app.prompt import Tool
from app.prompt.history.adapt import tool_dict
from tests.prompt.samples import (
    TIDE,
    call,
    chat,
    parts,
    say,
    tool_loop,
)
from tests.support.templates import SMOLLM3


def test_a_template_that_echoes_any_role_gets_system_for_developer(builder_for):
    text = builder_for().build(chat([say("developer", "Metric."), say("user", "Hi.")])).text
    assert text.startswith("<|im_start|>system\nMetric.")


def test_turns_are_made_to_alternate(builder_for):
    messages = [say("system", "Metric."), say("user", "Hi."), say("user", "Far?")]
    assert "user\nMetric.\n\nHi.\n\nFar?<end_of_turn>" in builder_for("gemma").build(chat(messages)).text


@pytest.mark.slow
def test_calls_are_written_in_the_familys_syntax(builder_for):
    prompt = builder_for(model=SMOLLM3).build(chat(tool_loop(), [TIDE]))
    assert (
        '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call><|im_end|>' in prompt.text
    )
    assert prompt.past_calls == 1


@pytest.mark.parametrize(
    ("name", "written"),
    [("qwen3_6", "<parameter=port>\nBrest\n"), ("deepseekv3", '```json\n{"port": "Brest"}\n```')],
)
@pytest.mark.parametrize("arguments", ['{"port": "Brest"}', {"port": "Brest"}])
def test_arguments_take_the_form_that_the_template_needs(builder_for, name, written, arguments):
    assert written in builder_for(name).build(chat(tool_loop(arguments))).text


@pytest.mark.parametrize("name", ["qwen3_6", "gptoss", "gemma4", "glm4_7", "mistral_medium_3_5"])
@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_reaches_the_template(builder_for, name, field):
    text = builder_for(name).build(chat(tool_loop(**{field: "try amber"}), [TIDE])).text
    assert text.count("try amber") == 1


@pytest.mark.parametrize("thinking", ["try amber", parts("try amber")])
def test_a_thinking_part_is_reasoning(builder_for, thinking):
    build = builder_for("qwen3_6").build
    as_part = tool_loop(content=[{"type": "thinking", "thinking": thinking}])
    assert build(chat(as_part)) == build(chat(tool_loop(reasoning="try amber")))


def test_reasoning_reaches_a_template_that_reads_only_the_short_name(builder_for):
    builder = builder_for("{% for m in messages %}{{ m.reasoning }}|{{ m.content }}{% endfor %}")
    messages = [say("user", "a"), say("assistant", "b", reasoning_content="why"), say("user", "c")]
    assert builder.build(chat(messages)).text == "|awhy|b|c"


def test_one_call_at_a_time_keeps_each_result_with_its_call(builder_for):
    calls = [call("a", '{"port": "Brest"}'), call("b", '{"days": 2}', "moon")]
    results = [say("tool", "waxing", tool_call_id="b"), say("tool", "ebbing", tool_call_id="a")]
    messages = [say("user", "Go."), say("assistant", None, tool_calls=calls), *results]
    text = builder_for("gptoss").build(chat(messages)).text
    assert re.findall("Brest|ebbing|days|waxing", text) == ["Brest", "ebbing", "days", "waxing"]


def test_call_ids_are_made_fit_and_still_match(builder_for):
    template = (
        "{% for m in messages %}{% for c in m.tool_calls %}"
        "{% if c.id|length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
        "#{{ c.id }} {{ c.function.arguments|tojson }}{% endfor %}"
        "{% if m.tool_call_id %}#{{ m.tool_call_id }} {% endif %}{{ m.content }}{% endfor %}"
    )
    builder = builder_for(template, family="mistral")
    text = builder.build(chat(tool_loop())).text
    asked, answered = re.findall(r"#(\w{9}) ", text)
    assert asked == answered
    assert builder.build(chat(tool_loop())).text == text


def test_a_history_refused_as_a_whole_is_retried_as_plain_turns(builder_for):
    template = (
        "{% for m in messages %}{% if m.role == 'tool' and loop.index > 5 %}"
        "{{ raise_exception('no') }}{% endif %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    )
    text = builder_for(template).build(chat([*tool_loop(), *tool_loop(), say("user", "And then?")])).text
    assert text.endswith("user: <tool_response>\nhigh at noon\n</tool_response>\n\nAnd then?\n")


def test_a_user_message_after_a_result_leaves_the_steps_as_they_were(builder_for):
    template = (
        "{% for m in messages %}{% if m.role == 'user' and loop.previtem and loop.previtem.role == 'tool' %}"
        "{{ raise_exception('no') }}{% endif %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    )
    text = builder_for(template).build(chat([*tool_loop(), say("user", "And then?")])).text
    assert text.endswith("tool: high at noon\nassistant: \nuser: And then?\n")


def test_text_beside_reasoning_and_calls_keeps_the_reasoning_of_earlier_steps(builder_for):
    messages = [*tool_loop(reasoning="try amber"), *tool_loop(reasoning="try teal", content="Once more.")[1:]]
    text = builder_for("gptoss").build(chat(messages)).text
    assert "try amber" in text
    assert "try teal\n\nOnce more." in text


@pytest.mark.parametrize(
    "demand",
    [
        "{% for tool in tools %}{% endfor %}",
        "{% for m in messages if m.role == 'assistant' %}{{ m.reasoning_content + '' }}{% endfor %}",
    ],
)
def test_a_template_gets_an_empty_value_where_it_fails_without_one(builder_for, demand):
    builder = builder_for(demand + "{% for m in messages %}{{ m.content }}{% endfor %}")
    assert builder.build(chat([say("user", "a"), say("assistant", "b"), say("user", "c")])).text == "abc"


@pytest.mark.parametrize("name", ["mistral_medium_3_5", "mistral_large_4_v2", "mistral_v2"])
@pytest.mark.parametrize("fields", [{}, {"content": parts("")}, {"reasoning_content": "Cut off"}])
def test_an_empty_answer_ends_no_conversation(builder_for, name, fields):
    empty, build = say("assistant", None) | fields, builder_for(name).build
    for before in ([say("user", "When?")], tool_loop()):
        assert "Again?" in build(chat([*before, empty, say("user", "Again?")])).text


def test_an_empty_prefill_gets_no_stand_in(builder_for):
    build, question = builder_for("mistral_medium_3_5").build, say("user", "When?")
    assert build(chat([question, say("assistant", "", prefix=True)])).text == build(chat([question])).text


@pytest.mark.parametrize("field", ["", "try amber"])
def test_a_block_in_an_answer_is_its_only_one(builder_for, field):
    build = builder_for("qwen3_6").build
    inline = tool_loop(content="<think>\ntry amber\n</think>\n\nLooking.", reasoning_content=field)
    assert build(chat(inline)).text == build(chat(tool_loop(content="Looking.", reasoning="try amber"))).text


# Instructions. The cases are model-written, some after faults that were reported against other servers.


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


def test_a_tool_keeps_the_clients_order_and_extra_keys():
    function = {"parameters": {"properties": {}, "type": "object"}, "returns": "text", "name": "tide"}
    sent = {"function": function, "defer_loading": True, "type": "function"}
    (tool,) = chat([say("user", "Hi.")], [sent]).tools
    assert json.dumps(tool_dict(tool)) == json.dumps(sent)


def test_a_tool_from_another_protocol_gets_the_usual_format():
    expected = '{"type": "function", "function": {"name": "tide", "description": "Tides.", "strict": true}}'
    assert json.dumps(tool_dict(Tool("tide", "Tides.", strict=True))) == expected
