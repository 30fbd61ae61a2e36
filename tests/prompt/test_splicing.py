"""A prompt that is made from the conversation's last one equals the one that is rendered whole."""

import itertools
import random
from datetime import datetime
from unittest.mock import patch

import pytest

from app.prompt import PromptError
from app.prompt.splicing import splicer
from tests.prompt.generators import Generator
from tests.prompt.samples import ALL_TEMPLATES, BARE_TOOL, TIDE, call, chat, say
from tests.support.plain_paths import without

LOOP = "{% for m in messages %}<|im_start|>{{ m.role }}\n BODY <|im_end|>\n{% endfor %}"
OPENER = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_scopes = map(str, itertools.count())


@pytest.fixture(autouse=True)
def keep_short_prompts(monkeypatch):
    monkeypatch.setattr(splicer, "_SHORTEST_TEXT", 0)


@pytest.fixture(autouse=True)
def clock():
    with patch("app.prompt.template.sandbox.datetime") as clock, patch.object(splicer, "datetime", clock):
        clock.now.return_value = datetime(2030, 1, 1)
        yield clock


def outcome(builder, conversation, **options):
    try:
        prompt = builder.build(conversation, **options)
    except PromptError as error:
        return error.message
    return prompt.text, prompt.ids, prompt.tail, prompt.past_calls


def count_splices(builder, conversations, **options):
    """Builds each in both ways, and fails if the two differ."""
    builder.probe_splicing()
    scope, splice, spliced = next(_scopes), splicer.splice, []

    def noting(*arguments):
        spliced.append(splice(*arguments))
        return spliced[-1]

    for conversation in conversations:
        with patch.object(splicer, "splice", noting):
            fast = outcome(builder, conversation, scope=scope, **options)
        with without("splicing"):
            assert fast == outcome(builder, conversation, **options)
    return sum(each is not None for each in spliced)


def splices_in_a_session(builder, rng):
    generator = Generator(rng)
    tools = rng.choice([None, [TIDE], [generator.tool(), TIDE, generator.tool()]])
    fields = {
        "chat_template_kwargs": rng.choice([{}, {}, {"preserve_thinking": True, "clear_thinking": False}])
    }
    requests = (chat(messages, tools, **fields) for messages in generator.long_session(requests=14))
    return count_splices(builder, requests, thinking=rng.choice([None, True, False]))


def questions(turns, **first):
    history = [say(role, f"{role} {turn}") for turn in range(turns) for role in ("user", "assistant")]
    return [history[0] | first, *history[1:], say("user", "And then?")]


def steps(count):
    history = [say("user", "When?")]
    for step in range(count):
        history += [
            say("assistant", None, reasoning="Ask.", tool_calls=[call(f"c{step}", '{"port": "Brest"}')]),
            say("tool", f"at {step}", tool_call_id=f"c{step}"),
        ]
    return history


@pytest.mark.sampled(12)
@pytest.mark.parametrize("name", ALL_TEMPLATES)
def test_random_sessions(builder_for, name):
    rng = random.Random(name)
    for _ in range(3):
        splices_in_a_session(builder_for(name), rng)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "gptoss", "gemma4"])
def test_each_turn_and_step_of_a_long_session_is_spliced(builder_for, name):
    builder = builder_for(name)
    assert count_splices(builder, [chat(questions(turns), [TIDE]) for turns in range(6, 11)]) == 4
    assert count_splices(builder, [chat(steps(count), [TIDE]) for count in range(6, 11)]) == 4


@pytest.mark.parametrize(
    "body",
    [
        "{{ loop.index }}. {{ m.content }}",
        "{% if loop.revindex < 40 %}{{ m.content }}{% else %}{{ m.content | upper }}{% endif %}",
        "{{ m.content }}{% if loop.first %}{{ messages | length }}{% endif %}",
        "{{ m.content }}{% if loop.last %}{{ messages[0].content }}{% endif %}",
        "{{ m.content }}{% set now = strftime_now %}{% if loop.first %}{{ now('%Y') }}{% endif %}",
    ],
)
def test_a_template_that_looks_at_the_whole_history_is_rendered_whole(builder_for, body):
    builder = builder_for(LOOP.replace("BODY", body) + OPENER)
    assert count_splices(builder, [chat(questions(turns)) for turns in range(6, 10)]) == 0


def test_tools_that_a_late_system_message_repeats_are_all_there(builder_for):
    body = "{{ m.content }}{% if m.role == 'system' %}{{ tools | tojson }}{% endif %}"
    builder = builder_for("{{ tools | tojson }}" + LOOP.replace("BODY", body) + OPENER)
    history = [say("system", "Be brief."), *questions(8)]
    requests = [history[:-2], history, [*history, say("system", "Be kind.")]]
    assert count_splices(builder, [chat(each, [TIDE, BARE_TOOL]) for each in requests]) == 1


def test_a_new_day_renews_the_date(builder_for, clock):
    builder = builder_for("{{ strftime_now('%F') }}" + LOOP.replace("BODY", "{{ m.content }}") + OPENER)
    for turns, day in ((6, 1), (7, 1), (8, 2)):
        clock.now.return_value = datetime(2030, 1, day)
        assert builder.build(chat(questions(turns))).text.startswith(f"2030-01-0{day}")


@pytest.mark.parametrize(
    ("before", "after"), [(1, True), (1, 1.0), ({"a": 1, "b": 2}, {"b": 2, "a": 1}), ("a", "b")]
)
def test_any_change_in_the_history_or_the_settings_shows(builder_for, before, after):
    body = "{{ m.content }}{{ (m.note or '') | tojson }}"
    builder = builder_for("{{ (tag or '') | tojson }}" + LOOP.replace("BODY", body) + OPENER)
    same = [chat(questions(turns, note=before)) for turns in (6, 7)]
    assert count_splices(builder, [*same, chat(questions(8, note=after))]) == 1
    tagged = [
        chat(questions(6 + n), chat_template_kwargs={"tag": tag}) for n, tag in enumerate([before, after])
    ]
    assert count_splices(builder, tagged) == 0


def test_half_a_surrogate_pair_in_past_arguments(builder_for):
    odd = say("assistant", None, tool_calls=[call("odd", '{"port": "\\ud800"}')])
    requests = [[*steps(6), odd, say("tool", "x", tool_call_id="odd"), *steps(n)[1:]] for n in range(3)]
    assert count_splices(builder_for("qwen3"), [chat(each, [TIDE]) for each in [steps(6), *requests]]) == 0


def test_scopes_share_nothing(builder_for):
    builder = builder_for("qwen3")
    builder.build(chat(questions(6)), scope="ada")
    with patch.object(splicer, "splice", side_effect=AssertionError):
        builder.build(chat(questions(7)), scope="bob")


def test_a_prompt_that_was_cut_is_not_kept(builder_for):
    builder = builder_for("qwen3")
    requests = [chat(questions(turns)) for turns in range(6, 9)]
    assert count_splices(builder, requests, fit=lambda text: text[-100:]) == 0
