import pytest
import torch

from app.engine.plugins.logits.logits_editor import WorkerExtension
from tests.support.processors import FAILURE_TOKEN as FAILED
from tests.support.processors import seen


def test_each_row_sees_the_drafts_before_it(worker):
    worker.add(2, [1, 2], [3], chosen={"record": {}})
    worker.add(0, [4])
    worker.add(1, [5], chosen={"record": {}})
    worker.step({2: [6, 7], 0: [8], 1: []})
    assert seen == [("r2", [1, 2], [3]), ("r2", [1, 2], [3, 6]), ("r2", [1, 2], [3, 6, 7]), ("r1", [5], [])]


def test_history_survives_rejected_drafts_and_preemption(worker):
    worker.add(0, [1], chosen={"record": {}})
    worker.step({0: [2, 3]})
    worker.histories[0] += [2, 9]
    worker.step({0: [-1]})
    worker.add(3, [1], [2, 9, 4], chosen={"record": {}})
    worker.step({3: []})
    assert [output for _, _, output in seen] == [[], [2], [2, 3], [2, 9], [2, 9, 4]]


def test_a_batch_is_one_call_on_the_rows_that_chose_it(worker):
    worker.add(3, [1, 2], [3], chosen={"record_batch": {}})
    worker.add(0, [4])
    worker.add(1, [5], chosen={"record_batch": {}})
    logits = worker.step({3: [6, 7, 8], 0: [9], 1: [9]})
    [rows] = seen
    assert rows[:6] == [
        ("r3", [-1, 1, 2, 3], 1),
        ("r3", [1, 2, 3, 6], 2),
        ("r3", [2, 3, 6, 7], 3),
        ("r3", [3, 6, 7, 8], 4),
        ("r1", [-1, -1, -1, 5], 0),
        ("r1", [-1, -1, 5, 9], 1),
    ]
    assert rows[6:] == [rows[5]] * 2
    assert logits[:, 0].tolist() == [1, 2, 3, 4, 0, 0, 5, 6]


def test_a_large_step_is_taken_in_slices(worker, monkeypatch):
    monkeypatch.setattr("app.engine.plugins.logits.logits_editor._MAX_ROWS", 2)
    for slot in range(3):
        worker.add(slot, [slot], chosen={"record_batch": {}, "say": {"ids": [40 + slot]}})
    worker.add(3, [1], chosen={"explode": {}})
    assert worker.forced({slot: [] for slot in range(4)}) == [40, 41, 42, FAILED]
    assert [[request_id for request_id, *_ in rows] for rows in seen] == [["r0", "r1"], ["r2"]]


def test_unfinished_prefills_are_left_out(worker):
    both = {"record": {}, "record_batch": {}}
    worker.add(0, [1, 2, 3], chosen=both)
    worker.add(1, [1, 2], [3, 4], chosen=both)
    worker.add(2, [5], chosen=both)
    worker.step({0: [], 1: [], 2: []}, prefilled={0: 2, 1: 3})
    assert seen == [("r2", [5], []), [("r2", [-1, -1, -1, 5], 0)]]


def test_requests_that_chose_nothing_cost_no_tensor_operation(worker):
    worker.add(0, [1], chosen={"record": {}})
    worker.add(1, [1], chosen={"record": {}})
    assert not worker.add(1, [1])
    apply = worker.editor.apply
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker.editor, "apply", lambda logits, ctx: apply("no tensor", ctx))
        assert worker.step({1: [2]}) == "no tensor"
    assert not seen


@pytest.mark.parametrize(
    "chosen", [{"explode": {}}, {"say": {"ids": []}}, {"fill": {"value": "nan"}}, {"fill": {"value": "-inf"}}]
)
def test_a_failure_ends_only_the_request_that_chose_the_processor(worker, limit_of, caplog, chosen):
    closing = limit_of(budget=0)
    worker.add(0, [1], chosen={**chosen, "record_batch": {}}, thinking=closing)
    worker.add(1, [1], chosen={"record_batch": {}})
    worker.add(2, [1], chosen={"say": {"ids": [42]}})
    worker.add(3, [1])
    assert worker.forced({0: [11], 1: [], 2: [], 3: []}) == [FAILED, FAILED, None, 42, None]
    assert "secret" not in caplog.text


def test_a_failure_on_a_rejected_draft_is_forgotten(worker, caplog):
    worker.add(0, [1], chosen={"say": {"ids": [5, 6]}})
    assert worker.forced({0: [9, 9]}) == [5, 6, FAILED]
    assert "say raised IndexError" in caplog.text
    worker.histories[0].append(5)
    assert worker.forced({0: []}) == [6]


def test_masked_tokens_and_the_failure_token_stay_out(worker):
    worker.add(0, [1], chosen={"fill": {"value": "3"}})
    worker.add(1, [1])
    logits = worker.step({0: [], 1: []}, masked=[7])
    assert (logits == -torch.inf).nonzero().tolist() == [[0, 7], [0, FAILED], [1, 7]]


def test_the_ngram_ban_counts_drafts(worker):
    worker.add(0, [1], [5, 6, 7], chosen={"no_repeat_ngram": {"size": 3}})
    logits = worker.step({0: [5, 6]})
    assert (logits[:, :10] == -torch.inf).nonzero().tolist() == [[2, 7]]


def test_time_is_reported_once(worker):
    take = WorkerExtension().take_processor_seconds
    take()
    worker.add(0, [1], chosen={"record": {}, "explode": {}})
    worker.step({0: []})
    assert set(take()) == {"record", "explode"}
    assert take() == {}
