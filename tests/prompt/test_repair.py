import random
import re

import pytest

from app.prompt import Conversation
from tests.prompt.samples import ALL_TEMPLATES, BARE_TOOL, RICH, TIDE, call, lost_words, parts, say, tool_loop
from tests.support.templates import SMOLLM3


def random_history(rng):
    words = (f"W{number:02}W" for number in range(100))
    messages = []
    for _ in range(rng.randint(1, 6)):
        role = rng.choice(["system", "developer", "user", "user", "assistant", "tool", "calls", "calls"])
        content = rng.choice([next(words), parts(next(words), next(words))])
        if role != "calls":
            messages.append(say(role, content))
            continue
        calls = [
            call(f"id{len(messages)}_{n}", f'{{"port": "{next(words)}"}}') for n in range(rng.randint(1, 2))
        ]
        messages.append(say("assistant", rng.choice([None, "", content]), tool_calls=calls))
        messages += [say("tool", next(words), tool_call_id=each["id"]) for each in calls]
    return [*messages, say("user", next(words))]


@pytest.mark.parametrize("name", ALL_TEMPLATES)
def test_nothing_vanishes(builder_for, name):
    builder = builder_for(name)
    assert lost_words(builder, RICH, [TIDE, BARE_TOOL]) == []
    rng = random.Random(name)
    for _ in range(12):
        messages = random_history(rng)
        assert lost_words(builder, messages, rng.choice([None, [BARE_TOOL]])) == [], messages


def test_late_instructions_join_the_first_where_the_template_demands_it(builder_for):
    messages = [say("developer", "Metric."), say("user", "Hi."), say("system", "Brief."), say("user", "Far?")]
    text = builder_for("qwen3_6").build(Conversation(messages)).text
    assert text.startswith("<|im_start|>system\nMetric.\n\nBrief.<|im_end|>\n<|im_start|>user\nHi.")


def test_a_template_that_echoes_any_role_gets_system_for_developer(builder_for):
    text = builder_for().build(Conversation([say("developer", "Metric."), say("user", "Hi.")])).text
    assert text.startswith("<|im_start|>system\nMetric.")


def test_turns_are_made_to_alternate(builder_for):
    messages = [say("system", "Metric."), say("user", "Hi."), say("user", "Far?")]
    assert (
        "user\nMetric.\n\nHi.\n\nFar?<end_of_turn>" in builder_for("gemma").build(Conversation(messages)).text
    )


def test_calls_are_written_in_the_familys_syntax(builder_for):
    prompt = builder_for(model=SMOLLM3).build(Conversation(tool_loop(), [TIDE]))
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
    assert written in builder_for(name).build(Conversation(tool_loop(arguments))).text


@pytest.mark.parametrize("name", ["qwen3_6", "gptoss", "gemma4", "glm4_7", "mistral_medium_3_5"])
@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_reaches_the_template(builder_for, name, field):
    text = builder_for(name).build(Conversation(tool_loop(**{field: "try amber"}), [TIDE])).text
    assert text.count("try amber") == 1


@pytest.mark.parametrize("thinking", ["try amber", parts("try amber")])
def test_a_thinking_part_is_reasoning(builder_for, thinking):
    build = builder_for("qwen3_6").build
    as_part = tool_loop(content=[{"type": "thinking", "thinking": thinking}])
    assert build(Conversation(as_part)) == build(Conversation(tool_loop(reasoning="try amber")))


def test_reasoning_reaches_a_template_that_reads_only_the_short_name(builder_for):
    builder = builder_for("{% for m in messages %}{{ m.reasoning }}|{{ m.content }}{% endfor %}")
    messages = [say("user", "a"), say("assistant", "b", reasoning_content="why"), say("user", "c")]
    assert builder.build(Conversation(messages)).text == "|awhy|b|c"


def test_one_call_at_a_time_keeps_each_result_with_its_call(builder_for):
    calls = [call("a", '{"port": "Brest"}'), call("b", '{"days": 2}', "moon")]
    results = [say("tool", "waxing", tool_call_id="b"), say("tool", "ebbing", tool_call_id="a")]
    messages = [say("user", "Go."), say("assistant", None, tool_calls=calls), *results]
    text = builder_for("gptoss").build(Conversation(messages)).text
    assert re.findall("Brest|ebbing|days|waxing", text) == ["Brest", "ebbing", "days", "waxing"]


def test_call_ids_are_made_fit_and_still_match(builder_for):
    template = (
        "{% for m in messages %}{% for c in m.tool_calls %}"
        "{% if c.id|length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
        "#{{ c.id }} {{ c.function.arguments|tojson }}{% endfor %}"
        "{% if m.tool_call_id %}#{{ m.tool_call_id }} {% endif %}{{ m.content }}{% endfor %}"
    )
    builder = builder_for(template, family="mistral")
    text = builder.build(Conversation(tool_loop())).text
    asked, answered = re.findall(r"#(\w{9}) ", text)
    assert asked == answered
    assert builder.build(Conversation(tool_loop())).text == text


def test_a_history_refused_as_a_whole_is_retried_as_plain_turns(builder_for):
    template = (
        "{% for m in messages %}{% if m.role == 'user' and loop.previtem and loop.previtem.role == 'tool' %}"
        "{{ raise_exception('no') }}{% endif %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    )
    text = builder_for(template).build(Conversation([*tool_loop(), say("user", "And then?")])).text
    assert text.endswith("user: <tool_response>\nhigh at noon\n</tool_response>\n\nAnd then?\n")
