import random
from dataclasses import replace

import pytest
import torch
from vllm.sampling_params import StructuredOutputsParams

from app.engine.logits import ThinkingLimit

OPEN, CLOSE, CALL, END, START = 128002, 128003, 128015, 128012, 128011
WORD, NEWLINE = 1000, 198
OPENED = ThinkingLimit([OPEN], [CLOSE], [[CALL]], starts_open=True, budget=3)
UNDECIDED = replace(OPENED, starts_open=False)
LONG_CLOSER = [END, START, 500, 600]


def generate(worker, limit, wishes, prompt=(WORD,)):
    """A model that writes its wishes, except where a token is forced."""
    worker.add(0, prompt, thinking=limit)
    for wish in wishes:
        [token] = worker.forced({0: []})
        worker.histories[0].append(wish if token is None else token)
    return worker.histories[0][len(prompt) :]


@pytest.mark.parametrize(
    ("limit", "start", "closes_at"),
    [
        (OPENED, [], 3),
        (replace(OPENED, budget=0), [], 0),
        (replace(OPENED, opener=[]), [], 3),
        (replace(OPENED, close_by=2), [], 2),
        (replace(OPENED, budget=None, close_by=5), [], 5),
        (replace(OPENED, budget=10**30), [], None),
        (OPENED, [WORD, CLOSE], None),
        (OPENED, [CLOSE, OPEN], None),
        (OPENED, [WORD, WORD, CALL], None),
        (UNDECIDED, [OPEN], 4),
        (UNDECIDED, [NEWLINE, 220, OPEN], 6),
        (replace(UNDECIDED, budget=0), [OPEN], 1),
        (replace(UNDECIDED, close_by=0), [NEWLINE, OPEN], 2),
        (UNDECIDED, [], None),
        (UNDECIDED, [WORD, OPEN], None),
        (UNDECIDED, [OPEN, CLOSE, OPEN], None),
    ],
)
def test_the_closer_comes_once_and_only_into_reasoning(worker, limit, start, closes_at):
    wishes = (start + [WORD] * 9)[:9]
    expected = [CLOSE if position == closes_at else wish for position, wish in enumerate(wishes)]
    # The prompt's tags count for nothing.
    assert generate(worker, limit, wishes, prompt=[CLOSE, CALL, WORD, OPEN]) == expected


@pytest.mark.parametrize(
    ("limits", "wishes", "written"),
    [
        ({"budget": 3}, [], [WORD, WORD, NEWLINE, CLOSE, WORD]),
        ({"budget": 3}, [NEWLINE], [NEWLINE, WORD, NEWLINE, CLOSE, WORD]),
        ({"budget": 3}, [WORD, CLOSE], [WORD, CLOSE, WORD, WORD, WORD]),
        ({"close_by": 1}, [], [NEWLINE, CLOSE, WORD, WORD, WORD]),
        ({"budget": 0}, [], [CLOSE, WORD, WORD, WORD, WORD]),
    ],
)
def test_the_lead_in_fits_within_the_limit(worker, limits, wishes, written):
    limit = replace(OPENED, lead_in=[NEWLINE], **limits)
    assert generate(worker, limit, (wishes + [WORD] * 5)[:5]) == written


def test_a_closer_of_several_tokens_is_written_whole(worker):
    limit = replace(OPENED, closer=LONG_CLOSER, call_openers=[[END]])
    assert generate(worker, limit, [WORD] * 9) == [WORD] * 3 + LONG_CLOSER + [WORD] * 2


def test_a_model_that_has_ended_its_message_may_go_on_to_a_call(worker):
    wishes = [WORD, END, START, 500, 700, WORD]
    assert generate(worker, replace(OPENED, closer=LONG_CLOSER, call_openers=[]), wishes) == wishes


@pytest.mark.parametrize(
    ("written", "forced"),
    [
        ("<plan>\nFirst this, then", "</plan>"),
        (" \n <plan>First this, then", "</plan>"),
        ("<plan>First this.</", "plan>"),
        ("<plan>So.</plan>\n\nThe answer", ""),
        ("<plan>So: <function=get_time", ""),
        ('"<plan>" is a tag', ""),
        ("<plan>It ends at <tool", "</plan>"),
    ],
)
def test_plain_markers_are_found_however_they_are_tokenized(worker, tokenizer, written, forced):
    opener, closer, call, wishes = tokenizer(["<plan>", "</plan>", "<function=", written])["input_ids"]
    limit = ThinkingLimit(opener, closer, [call], starts_open=False, close_by=len(wishes))
    output = generate(worker, limit, wishes + [WORD] * 4)
    assert tokenizer.decode([token for token in output if token != WORD]) == written + forced


def test_a_marker_spelled_in_ordinary_tokens_is_text(worker, tokenizer):
    spelled = [token for part in ("</", "think", ">") for token in tokenizer.encode(part)]
    assert generate(worker, OPENED, [*spelled, WORD]) == [*spelled, CLOSE]


def test_speculation_and_preemption_change_nothing(worker):
    rng = random.Random(0)
    for _ in range(12):
        limit = replace(
            UNDECIDED, closer=LONG_CLOSER, starts_open=rng.random() < 0.5, budget=rng.randrange(6)
        )
        wishes = [OPEN, *rng.choices([WORD, NEWLINE, CALL], [12, 4, 1], k=11)]
        expected, output = generate(worker, limit, wishes), []
        worker.add(1, [WORD] * 3)
        while len(output) < len(expected):
            slot = rng.choice([2, 3])
            worker.add(slot, [WORD] * 5, output, thinking=limit)
            drafts = [
                rng.choice([token, token, END, -1])
                for token in expected[len(output) : -1][: rng.randrange(4)]
            ]
            rows = worker.forced({1: [WORD], slot: drafts}, optimism=rng.randrange(7))
            assert rows[:2] == [None, None]
            for token, draft in zip(rows[2:], [*drafts, None], strict=True):
                output.append(wishes[len(output)] if token is None else token)
                if output[-1] != draft:
                    break
        assert output == expected


def test_the_closer_overrides_every_mask_but_a_grammar(worker):
    limit = replace(OPENED, budget=0)
    worker.add(0, [WORD], thinking=limit)
    worker.add(1, [WORD], thinking=limit, structured_outputs=StructuredOutputsParams(regex="a+"))
    assert worker.forced({0: [], 1: []}, masked=[CLOSE]) == [CLOSE, None]
    assert worker.forced({0: [], 1: []}) == [CLOSE, CLOSE]


def test_a_slot_forgets_its_last_request(worker):
    assert worker.add(0, [WORD], thinking=replace(OPENED, budget=0))
    assert not worker.add(0, [WORD], thinking=replace(OPENED, budget=None))
    assert torch.count_nonzero(worker.step({0: []})) == 0


def test_nothing_waits_for_the_device(blind_worker, caplog):
    blind_worker.add(0, [WORD], [OPEN, WORD, WORD], thinking=UNDECIDED, chosen={"no_repeat_ngram": {}})
    blind_worker.add(1, [WORD])
    for drafts in ([], [WORD, WORD]):
        assert blind_worker.step({1: [], 0: drafts}).is_meta
    assert not caplog.records
