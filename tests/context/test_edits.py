"""Truncation, and Anthropic's edits that clear results and reasoning."""

import re
from itertools import pairwise

import pytest

from app.context.edits import CLEARED
from tests.context.agent_histories import (
    CONTEXT,
    INSTRUCTIONS,
    Messages,
    Responses,
    edits,
    filler,
    turn,
    turns,
    user,
)
from tests.support.protocols import MESSAGES, RESPONSES, named_events, respond, xml_call
from tests.support.wire import beside

CLEAR_RESULTS, CLEAR_THINKING = "clear_tool_uses_20250919", "clear_thinking_20251015"
COUNT = f"{MESSAGES}/count_tokens"


def numbers(prompt, letter):
    return [int(number) for number in re.findall(rf"<{letter}(\d+)>", prompt)]


def breaks(prompts):
    """How many prompts don't begin with the history of the one before."""
    return sum(
        not after.startswith(before.rpartition("<|im_start|>")[0]) for before, after in pairwise(prompts)
    )


def amount(kind, value):
    return {"type": kind, "value": value}


class TestTruncation:
    def send(self, server, history, **fields):
        return server.http.post(RESPONSES, json=Responses().body(history, truncation="auto", **fields))

    def test_a_history_that_fits_is_left_alone(self, server, model):
        history = [*turns(9), *user("<now>")]
        reply = self.send(server, history)
        assert (reply.json()["truncation"], reply.headers.get("x-request-adjusted")) == ("auto", None)
        server.post(RESPONSES, **Responses().body(history))
        assert model.prompts[0] == model.prompts[1]

    def test_the_oldest_turns_go(self, server, model):
        history = [*turns(2), {"role": "developer", "content": "<late>"}, *turns(50)[4:], *user("<now>")]
        truncated = server.metric("prefrontal_context_edits_total", kind="truncation")
        reply = self.send(server, history)
        assert reply.headers["x-request-adjusted"] == "history.messages=omitted"
        (prompt,) = model.prompts
        kept = numbers(prompt, "q")
        assert 4 < len(kept) < 16 and kept == numbers(prompt, "a") == list(range(kept[0], 50))
        assert all(text in prompt for text in (INSTRUCTIONS, "<late>", "<now>"))
        count = server.post(f"{RESPONSES}/input_tokens", **Responses().body(history, truncation="auto"))
        assert count["input_tokens"] == reply.json()["usage"]["input_tokens"]
        assert server.metric("prefrontal_context_edits_total", kind="truncation") == truncated + 1

    def test_a_long_turn_keeps_its_question_and_is_cut_in_large_steps(self, server, model):
        for count in range(1, 61):
            assert self.send(server, Responses().steps(count, 50)).status_code == 200
            kept = numbers(model.prompts[-1], "r")
            assert kept == numbers(model.prompts[-1], "p") == list(range(kept[0], count))
            assert "<task>" in model.prompts[-1]
        assert 3 <= breaks(model.prompts) <= 9

    @pytest.mark.parametrize(("asked", "room"), [(None, CONTEXT // 8), (400, 400), (10**6, CONTEXT // 4)])
    def test_the_reply_has_room(self, server, model, asked, room):
        for count in range(20, 26):
            usage = self.send(server, [*turns(count), *user("a")], max_output_tokens=asked).json()["usage"]
            assert usage["input_tokens"] <= CONTEXT - room

    def test_the_newest_turn_is_never_cut(self, server, model):
        assert self.send(server, [*turns(5), *user(filler("now", 1600))]).status_code == 200
        assert filler("now", 1600) in model.prompts[0] and not numbers(model.prompts[0], "q")
        for history in ([*turns(5), *user(filler("now", 2100))], Responses().steps(3, 2100)):
            assert self.send(server, history).json()["error"]["code"] == "context_length_exceeded"

    def test_reasoning_that_the_template_leaves_out_takes_no_room(self, server, model):
        thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": filler("t", 900)}]}
        history = [each for question, answer in map(turn, range(9)) for each in (question, thought, answer)]
        self.send(server, [*history, *user("<now>")])
        assert numbers(model.prompts[0], "q") == list(range(9))

    def test_a_history_past_all_that_is_ever_counted(self, server, model, monkeypatch):
        monkeypatch.setattr("app.prompt.prompt_limits.MAX_CHARACTERS", 20_000)
        assert self.send(server, Responses().steps(100)).status_code == 200

    def test_a_stored_history_keeps_everything(self, server, model, tmp_path):
        with beside(server, store=str(tmp_path / "responses.db")) as stored:
            first = respond(stored, input=[*turns(40), *user("<now>")], truncation="auto")
            fields = {"previous_response_id": first["id"], "truncation": "auto"}
            second = stored.post(RESPONSES, input="<next>", **fields)
            assert "<now>" in model.prompts[-1] and "<q0>" not in model.prompts[-1]
            listed = stored.openai.responses.input_items.list(second["id"], order="asc", limit=100).data
            assert len(listed) == 84 and listed[0].content[0].text == filler("q0")


class TestClearToolUses:
    def send(self, server, history, **options):
        body = Messages().body(history, **edits({"type": CLEAR_RESULTS, **options}))
        return server.post(MESSAGES, **body)["context_management"]["applied_edits"]

    def test_below_the_trigger_nothing_is_cleared(self, server, model):
        assert self.send(server, Messages().steps(6), trigger=amount("input_tokens", 1500)) == []
        assert self.send(server, Messages().steps(6), trigger=amount("tool_uses", 6)) == []
        assert not any(CLEARED in prompt for prompt in model.prompts)

    @pytest.mark.parametrize("trigger", [None, amount("input_tokens", 1), amount("tool_uses", 5)])
    def test_the_oldest_results_go_and_the_counts_are_exact(self, server, model, trigger):
        plain = Messages().body(Messages().steps(6))
        body = plain | edits({"type": CLEAR_RESULTS, "trigger": trigger})
        before, count = server.post(COUNT, **plain)["input_tokens"], server.post(COUNT, **body)
        reply, ending = server.post(MESSAGES, **body), named_events(server, MESSAGES, **body)[-2]
        after = reply["usage"]["input_tokens"]
        assert count == {"input_tokens": after, "context_management": {"original_input_tokens": before}}
        edit = {"type": CLEAR_RESULTS, "cleared_tool_uses": 3, "cleared_input_tokens": before - after}
        assert reply["context_management"] == ending["context_management"] == {"applied_edits": [edit]}
        prompt = model.prompts[0]
        assert (numbers(prompt, "r"), numbers(prompt, "p")) == ([3, 4, 5], list(range(6)))
        assert prompt.count(CLEARED) == 3

    @pytest.mark.parametrize(
        ("options", "results", "inputs"),
        [
            ({"exclude_tools": ["note"]}, [1, 3], [0, 1, 2, 3]),
            ({"clear_tool_inputs": True}, [3], [3]),
            ({"clear_tool_inputs": ["note"]}, [3], [0, 2, 3]),
            ({"clear_at_least": amount("input_tokens", 250)}, [3], [0, 1, 2, 3]),
            ({"clear_at_least": amount("input_tokens", 400)}, [0, 1, 2, 3], [0, 1, 2, 3]),
            # The model has yet to read the last result.
            ({"keep": amount("tool_uses", 0)}, [3], [0, 1, 2, 3]),
        ],
    )
    def test_options(self, server, model, options, results, inputs):
        history = Messages().steps(4)
        history[3:5] = Messages().step(1, name="note")
        options = {"trigger": amount("input_tokens", 1), "keep": amount("tool_uses", 1)} | options
        applied = self.send(server, history, **options)
        assert (numbers(model.prompts[0], "r"), numbers(model.prompts[0], "p")) == (results, inputs)
        assert sum(edit["cleared_tool_uses"] for edit in applied) == 4 - len(results)

    @pytest.mark.parametrize("trigger", [amount("input_tokens", 100_000), amount("tool_uses", 7)])
    def test_it_clears_in_large_steps_and_within_the_context(self, server, model, trigger):
        for count in range(1, 21):
            self.send(server, Messages().steps(count, 120), trigger=trigger, keep=amount("tool_uses", 1))
        assert 1 <= breaks(model.prompts[:16]) <= 3

    @pytest.mark.parametrize(
        ("edit", "param"),
        [
            ({"type": CLEAR_RESULTS, "keep": amount("input_tokens", 1)}, "keep.type"),
            ({"type": CLEAR_RESULTS, "trigger": {"type": "tool_uses"}}, "trigger.value"),
            ({"type": CLEAR_RESULTS, "keep": amount("tool_uses", -1)}, "keep.value"),
            ({"type": CLEAR_THINKING, "keep": amount("thinking_turns", 0)}, "keep.value"),
        ],
    )
    def test_a_value_that_means_nothing_is_refused(self, server, edit, param):
        reply = server.http.post(MESSAGES, json=Messages().body(user("a"), **edits(edit)))
        assert reply.status_code == 400 and f"context_management.edits[0].{param}" in reply.text

    def test_an_unknown_edit_is_reported(self, server, model):
        reply = server.http.post(MESSAGES, json=Messages().body(user("a"), **edits({"type": "fold_2031"})))
        assert reply.headers["x-request-adjusted"] == "context_management.edits=omitted"


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        (None, [4, 5]),
        (amount("thinking_turns", 2), [2, 3, 4, 5]),
        ("all", range(6)),
        ({"type": "all"}, range(6)),
    ],
)
def test_clear_thinking_keeps_whole_turns(server, model, keep, kept):
    history = []
    for number in range(6):
        step = Messages().step(number, 1)
        step[0]["content"].insert(0, {"type": "thinking", "thinking": filler(f"t{number}", 20)})
        history += [*user("Go."), *step] if number % 2 == 0 else step
    plain = Messages().body(history, chat_template_kwargs={"preserve_thinking": True})
    reply = server.post(MESSAGES, **plain, **edits({"type": CLEAR_THINKING, "keep": keep}))
    assert numbers(model.prompts[0], "t") == list(kept)
    saved = server.post(COUNT, **plain)["input_tokens"] - reply["usage"]["input_tokens"]
    edit = {
        "type": CLEAR_THINKING,
        "cleared_thinking_turns": 3 - len(kept) // 2,
        "cleared_input_tokens": saved,
    }
    assert reply["context_management"]["applied_edits"] == ([edit] if len(kept) < 6 else [])


def test_a_new_call_never_gets_the_id_of_one_that_was_dropped(server, model, monkeypatch):
    """Kimi's ids count the calls in the prompt."""
    monkeypatch.setattr("parsers.Family.new_call_id", lambda family, name, index, seed: f"c{index}")
    model.reply = f"</think>\n\n{xml_call('read', path='a')}"
    history = Responses().steps(30)
    reply = server.post(RESPONSES, **Responses().body(history, truncation="auto"))
    assert reply["output"][-1]["call_id"] == "c30"
    reply = server.post(RESPONSES, **Responses().body(history, **Responses().compacting()))
    assert reply["output"][-1]["call_id"] == "c30"
    reply = server.post(RESPONSES, **Responses().body([*history, reply["output"][0]]))
    assert reply["output"][-1]["call_id"] == "c30"
