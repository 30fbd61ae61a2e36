"""One choice, given the engine's outputs by hand. Its vocabulary has a token for each byte."""

from array import array

import numpy as np
import pytest

from app.engine.engine_request import Ending, EngineRequest
from app.engine.sampling_options import Sampling
from app.generation.choice import Choice
from app.generation.delta import Transcript
from app.generation.planning import Plan
from app.generation.task import Task
from app.grammar.grammar_request import ToolUse
from app.prompt import Prompt
from parsers import Kind, Outcome, get_family
from parsers.vocabulary import SINGLE_BYTES

FAMILY = get_family("hermes")
CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
EOS = "\4"
STOP, LENGTH = Ending(truncated=False), Ending(truncated=True)


def play(output, ending, step=1, family=FAMILY, past_ids=(), **fields):
    task, prompt = Task(prompt=["p"], **fields), Prompt(array("i", [1]), "p")
    prompt.past_calls, prompt.past_call_ids = len(past_ids), set(past_ids)
    plan = Plan(
        prompt=prompt,
        request=EngineRequest(
            prompt=prompt.tokens, n=1, max_tokens=99, sampling=task.sampling, arrival=0, request_id="r"
        ),
        family=family,
        vocabulary=SINGLE_BYTES,
        tools={"f": {}},
        skip_special_tokens=True,
        is_constrained=False,
        may_fall_back=True,
        adjusted={},
        grammar_request=None,
        compiler=None,
    )
    choice, transcript, tokens = Choice(task, plan, 0, "run"), Transcript("in order"), list(output.encode())
    for start in range(0, len(tokens), step):
        new = tokens[start : start + step]
        rows = np.array(new)[:, None], np.full((len(new), 1), -0.5), np.ones(len(new), int)
        transcript.extend(choice.advance(new, rows, ending if start + step >= len(tokens) else None))
        if choice.finish_reason:
            break
    return choice, transcript


@pytest.mark.parametrize("step", [1, 4, 999])
@pytest.mark.parametrize(
    ("output", "ending", "fields", "content", "finish_reason", "stop_reason", "kept"),
    [
        (f"Hi{EOS}", STOP, {}, "Hi", "stop", None, f"Hi{EOS}"),
        ("Hi", LENGTH, {}, "Hi", "length", None, "Hi"),
        (f"{CALL}{EOS}", STOP, {}, "", "tool_calls", None, f"{CALL}{EOS}"),
        (CALL, LENGTH, {}, "", "length", None, CALL),
        ("a END b", LENGTH, {"stop": ["END"]}, "a ", "stop", "END", "a END"),
        ("a END", LENGTH, {"stop": ["END"], "include_stop": True}, "a END", "stop", "END", "a END"),
        ("a EN", LENGTH, {"stop": ["END"]}, "a EN", "length", None, "a EN"),
        # The parser holds "<tool" back until the output ends.
        ("a <tool", LENGTH, {"stop": ["<to"]}, "a ", "stop", "<to", "a <tool"),
        ("a!", Ending(False, 33), {"sampling": Sampling(stop_token_ids=[33])}, "a", "stop", 33, "a!"),
        (
            "a!",
            Ending(False, 33),
            {"sampling": Sampling(stop_token_ids=[33]), "include_stop": True},
            "a!",
            "stop",
            33,
            "a!",
        ),
        (f"a{EOS}", STOP, {"include_stop": True}, "a", "stop", None, f"a{EOS}"),
        (
            "<think>Secret.</think>END",
            LENGTH,
            {"stop": ["END"]},
            "",
            "stop",
            "END",
            "<think>Secret.</think>END",
        ),
        ("<think>say END now", LENGTH, {"stop": ["END"]}, "say ", "length", None, "<think>say END now"),
        ("x", LENGTH, {"max_tokens": 0}, "", "length", None, ""),
        ("<think>One.\nTwo. \n", LENGTH, {}, "Two.", "length", None, "<think>One.\nTwo. \n"),
    ],
)
def test_how_it_ends(output, ending, fields, content, finish_reason, stop_reason, kept, step):
    choice, transcript = play(output, ending, step, **fields)
    assert transcript.text(Kind.CONTENT) == content
    assert (choice.finish_reason, choice.stop_reason) == (finish_reason, stop_reason)
    assert bytes(choice.token_ids.tolist()).decode() == kept


@pytest.mark.parametrize("step", [1, 3])
def test_entries_spell_the_text_of_their_channel(step):
    choice, transcript = play(
        f"<think>é</think>ü END{EOS}", STOP, step, sampling=Sampling(logprobs=0), stop=["END"]
    )
    entries = list(zip(transcript.entry_kinds, transcript.entries, strict=True))
    for kind, text in ((Kind.REASONING, "é"), (Kind.CONTENT, "ü ")):
        assert bytes(entry.token_id for each, entry in entries if each is kind).decode() == text
    assert choice.cumulative_logprob == -0.5 * len(choice.token_ids)


def test_rows_that_another_request_asked_for_are_left_out():
    choice, transcript = play("Hi", LENGTH)
    assert (list(transcript.entries), choice.cumulative_logprob) == ([], None)


@pytest.mark.parametrize(
    ("written", "outcome", "finish_reason"),
    [('{"sql": "DELETE FROM berths!', Outcome.CUT, "bad_call"), ('{"n": 1}}!', Outcome.WHOLE, "tool_calls")],
)
def test_a_clients_stop_token_closes_no_arguments(written, outcome, finish_reason):
    output = '<tool_call>{"name": "f", "arguments": ' + written
    choice, transcript = play(output, Ending(False, 33), sampling=Sampling(stop_token_ids=[33]))
    assert (transcript.calls[0].outcome, choice.finish_reason) == (outcome, finish_reason)


@pytest.mark.parametrize("step", [1, 999])
@pytest.mark.parametrize("fields", [{"stop": ["END"]}, {"tools": ToolUse((), parallel=False)}])
def test_a_call_has_its_outcome_when_we_end_the_choice(step, fields):
    choice, transcript = play(f"{CALL}END{CALL}", LENGTH, step, **fields)
    assert (choice.outcomes, choice.finish_reason) == ([Outcome.WHOLE], "tool_calls")
    assert [call.outcome for call in transcript.calls] == [Outcome.WHOLE]


@pytest.mark.parametrize(
    ("past", "written", "given"),
    [
        ([0], [1, 7], [1, 7]),
        ([0], [0, 1], [1, 2]),
        ([], [0, 0, 0], [0, 1, 2]),
        ([2, 3], [2, 4], [4, 5]),
    ],
)
def test_no_id_comes_twice(past, written, given):
    def ids(numbers):
        return [f"functions.f:{number}" for number in numbers]

    calls = (
        f"<|tool_call_begin|>{each}<|tool_call_argument_begin|>{{}}<|tool_call_end|>" for each in ids(written)
    )
    output = f"<|tool_calls_section_begin|>{''.join(calls)}<|tool_calls_section_end|>{EOS}"
    _, transcript = play(output, STOP, family=get_family("kimi_k2"), past_ids=ids(past))
    assert [call.call_id for call in transcript.calls] == ids(given)
