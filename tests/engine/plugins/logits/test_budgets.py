import random
from dataclasses import replace

import pytest
import torch
from vllm.sampling_params import StructuredOutputsParams

from app.engine.plugins.logits import thinking_budgets as budgets
from app.engine.plugins.logits.logit_rows import Readback
from app.engine.plugins.logits.reasoning_tracker import GRACE
from parsers import Start

OPEN, CLOSE, CALL = 128002, 128003, 128015
WORD, NEWLINE, SPACE = 1000, 198, 220


def generate(worker, limit, wishes, prompt=(WORD,)):
    """A model that writes its wishes, except where a token is forced."""
    worker.add(0, prompt, thinking=limit)
    for wish in wishes:
        [token] = worker.forced({0: []})
        worker.histories[0].append(wish if token is None else token)
    return worker.histories[0][len(prompt) :]


@pytest.mark.parametrize(
    ("limits", "start", "closes_at"),
    [
        ({"budget": 3}, [], 3),
        ({"budget": 3}, [WORD, NEWLINE], 3),
        ({"budget": 3, "answer_at": 3}, [], 2),
        ({"answer_at": 6}, [], 5),
        ({"budget": 10**30}, [], None),
        ({"budget": 3}, [WORD, CLOSE], None),
        ({"budget": 3}, [CLOSE, OPEN], None),
        ({"budget": 5}, [WORD, CALL], 5),
        ({"budget": 3}, [WORD, CALL], 4),
        ({"start": Start.UNDECIDED, "budget": 3}, [OPEN], 4),
        ({"start": Start.UNDECIDED, "budget": 3}, [NEWLINE, SPACE, OPEN], 6),
        ({"start": Start.UNDECIDED, "budget": 3}, [], None),
        ({"start": Start.UNDECIDED, "budget": 3}, [WORD, OPEN], None),
        ({"start": Start.UNDECIDED, "budget": 3}, [OPEN, CLOSE, OPEN], None),
    ],
)
def test_the_closer_comes_once_and_only_into_reasoning(worker, limit_of, limits, start, closes_at):
    wishes = (start + [WORD] * 9)[:9]
    expected = list(wishes)
    if closes_at:
        expected[closes_at - 1 : closes_at + 1] = [NEWLINE, CLOSE]
    # The prompt's tags count for nothing.
    assert generate(worker, limit_of(**limits), wishes, prompt=[CLOSE, CALL, WORD, OPEN]) == expected


@pytest.mark.parametrize(
    ("limits", "start"),
    [
        ({"budget": 0}, []),
        ({"start": Start.UNDECIDED, "budget": 0}, [OPEN]),
        ({"start": Start.UNDECIDED, "answer_at": 0}, [NEWLINE, OPEN]),
    ],
)
def test_with_no_room_the_lead_in_is_left_out(worker, limit_of, limits, start):
    assert generate(worker, limit_of(**limits), [*start, WORD, WORD]) == [*start, CLOSE, WORD]


@pytest.mark.parametrize(
    ("family", "written", "forced"),
    [
        ("seed_oss", "<seed:think>\nFirst this, then", "\n</seed:think>"),
        ("seed_oss", " \n <seed:think>First this, then", "\n</seed:think>"),
        ("seed_oss", "<seed:think>So.</seed:think>\n\nThe answer", ""),
        ("seed_oss", '"<seed:think>" is a tag', ""),
        ("granite3_2", "Here is my thought process: Easy. Here's my response: one two", ""),
        ("granite3_2", "Here's my thought process: Easy", "\nHere is my response:"),
        ("hermes", "<think>I could write <tool_call> here", "\n</think>"),
        ("hermes", '<think>So <tool_call>{"name": <function-name>}</tool_call> it is', "\n</think>"),
        ("hermes", '<think>So <tool_call>\n{"name": "put", "arguments": {"text": "a', ""),
        ("hermes", '<think>So <tool_call>{"arguments": {"text": "} </tool_call> a', ""),
        # The parser takes this call for text, since its opener stands in an envelope that is none.
        (
            "cohere",
            '<|START_THINKING|><|START_ACTION|>{"a": <|START_ACTION|>[\n{"tool_name": "put"} so',
            "\n<|END_THINKING|>",
        ),
        # Here the second opener is what ends that envelope, so it begins a call.
        ("hermes", '<think><tool_call>{"a": b <tool_call>\n{"name": "put", "arguments": {"text": "a', ""),
        ("qwen_xml", "<think>So <tool_call>\n<function=put>\n<parameter=text>\na", ""),
    ],
)
def test_markers_are_found_however_they_merge_with_text(worker, tokenizer, limit_of, family, written, forced):
    wishes = tokenizer.encode(written)
    limit = replace(limit_of(family, Start.UNDECIDED, answer_at=0), close_by=len(wishes) + 1)
    output = generate(worker, limit, wishes + [WORD] * 9)
    assert tokenizer.decode([token for token in output if token != WORD]) == written + forced


def test_a_marker_spelled_in_ordinary_tokens_is_text(worker, tokenizer, limit_of):
    spelled = [token for part in ("</", "think", ">") for token in tokenizer.encode(part)]
    assert generate(worker, limit_of(budget=4), [*spelled, WORD, WORD]) == [*spelled, NEWLINE, CLOSE]


def test_a_head_that_stays_undecided_is_cut_off_after_the_grace(worker, limit_of):
    output = generate(worker, limit_of(budget=3), [CALL] + [SPACE] * (GRACE + 5))
    assert output.index(CLOSE) == 3 + GRACE


def test_arguments_before_the_name_are_never_cut_off(worker, tokenizer, limit_of):
    wishes = tokenizer.encode('<tool_call>{"arguments": {"a": "' + "so " * GRACE + '"}, "name": "put"} and')
    assert generate(worker, limit_of(budget=3), wishes) == wishes


def test_drafts_preemption_and_late_copies_change_nothing(worker, tokenizer, limit_of, monkeypatch):
    rng = random.Random(0)
    for _ in range(12):
        limit = limit_of("seed_oss", rng.choice([Start.OPEN, Start.UNDECIDED]), budget=rng.randrange(8))
        text = "".join(rng.choices([" so", "\n", "<seed:tool_call>", "</seed:think>"], [12, 4, 2, 1], k=11))
        wishes = tokenizer.encode("<seed:think>" + text)
        expected, output, slot = generate(worker, limit, wishes), [], None
        worker.add(1, [WORD] * 3)
        with monkeypatch.context() as patch:
            patch.setattr(Readback, "has_arrived", lambda _: rng.random() < 0.5)
            patch.setattr(budgets, "_MAX_ELEMENTS", rng.choice([1, 2000, 2**21]))
            while len(output) < len(expected):
                if slot is None or rng.random() < 0.3:
                    slot = rng.choice([2, 3])
                    worker.add(slot, [WORD] * 5, output, thinking=limit)
                worker.histories[slot] = [WORD] * 5 + output
                right = expected[len(output) : -1][: rng.randrange(4)]
                drafts = [rng.choice([token, token, limit.closer[0], -1]) for token in right]
                rows = worker.forced({1: [WORD], slot: drafts}, optimism=rng.randrange(7))
                assert rows[:2] == [None, None]
                for token, draft in zip(rows[2:], [*drafts, None], strict=True):
                    output.append(wishes[len(output)] if token is None else token)
                    if output[-1] != draft:
                        break
        assert output == expected


def test_the_closer_overrides_every_mask_but_a_grammar(worker, limit_of):
    limit = limit_of(budget=0)
    worker.add(0, [WORD], thinking=limit)
    worker.add(1, [WORD], thinking=limit, structured_outputs=StructuredOutputsParams(regex="a+"))
    assert worker.forced({0: [], 1: []}, masked=[CLOSE]) == [CLOSE, None]
    assert worker.forced({0: [], 1: []}) == [CLOSE, CLOSE]


def test_a_slot_forgets_its_last_request(worker, limit_of):
    assert worker.add(0, [WORD], thinking=limit_of(budget=0))
    assert not worker.add(0, [WORD])
    assert torch.count_nonzero(worker.step({0: []})) == 0


def test_news_of_a_slots_last_request_does_not_free_the_next(worker, limit_of):
    worker.add(0, [WORD], [CLOSE], thinking=limit_of(budget=0))
    assert worker.forced({0: []}) == [None]
    worker.add(0, [WORD], thinking=limit_of(budget=0))
    assert worker.forced({0: []}) == [CLOSE]


def test_no_tensor_is_touched_before_the_limit_or_once_the_reasoning_is_known_to_be_over(worker, limit_of):
    worker.add(0, [WORD], [WORD], thinking=limit_of(budget=9))
    worker.add(1, [WORD], [WORD, CLOSE, WORD], thinking=limit_of(budget=3))
    worker.step({0: [], 1: []})
    assert worker.editor.apply("no tensor", worker.context({0: [], 1: []})) == "no tensor"


def test_nothing_waits_for_the_device(blind_worker, limit_of, caplog):
    limit = limit_of(start=Start.UNDECIDED, budget=3)
    blind_worker.add(0, [WORD], [OPEN, WORD, WORD], thinking=limit, chosen={"no_repeat_ngram": {}})
    blind_worker.add(1, [WORD])
    for drafts in ([], [WORD, WORD]):
        assert blind_worker.step({1: [], 0: drafts}).is_meta
    assert not caplog.records
