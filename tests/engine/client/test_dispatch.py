import asyncio
from array import array
from itertools import accumulate
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import LogprobsLists

from app.engine.client.dispatch import Dispatcher
from app.engine.client.stats import ParentRequest, SequenceState, Stats
from app.engine.controls import EngineMode
from app.engine.engine_request import Ending, EngineRequest
from app.engine.sampling_options import Sampling
from logprobs import read_rows

FAILURE_TOKEN = 99


class Recorder:
    """A receiver that can end its sequence, or break, at a given token."""

    def __init__(self, dispatcher, sequence_id, stop_at=None, break_at=None, **sampling):
        self.calls = []
        self.scored = []
        self._end = lambda: dispatcher.end(sequence_id, finished=True)
        self._stop_at, self._break_at = stop_at, break_at
        request = EngineRequest(
            prompt=array("i", [1]),
            n=1,
            max_tokens=9,
            sampling=Sampling(**sampling),
            arrival=0,
            request_id="r",
        )
        dispatcher.sequences[sequence_id] = SequenceState(sequence_id, request, self, ParentRequest(1), 0)

    def begin(self, cached_tokens, prompt_rows):
        self.calls.append("begin")

    def advance(self, tokens, rows, ending):
        if self._break_at in tokens:
            raise ValueError
        self.calls.append((tokens, ending) if ending else tokens)
        if rows is not None:
            self.scored += [entry.token_id for entry in read_rows(rows, 0)]
        if self._stop_at in tokens:
            self._end()

    def fail(self, error):
        self.calls.append((error.status, error.code))


@pytest.fixture
def aborted():
    return []


@pytest.fixture
def dispatcher(aborted):
    stats = Mock(Stats)
    stats.note_output = lambda sequence, output, step: setattr(
        sequence.stats, "first_token_ts", step.timestamp
    )
    return Dispatcher(
        SimpleNamespace(failure_token=FAILURE_TOKEN),
        stats,
        EngineMode(1),
        aborted.append,
        lambda: aborted.append("stopping"),
        resend=Mock(),
    )


def out(token, sequence_id="a", **fields):
    return EngineCoreOutput(sequence_id, [token], **fields)


def step_with_logprobs(outputs, asking):
    """A step as the scheduler packs it, in which the outputs at the positions `asking` have logprobs."""
    counts = [len(output.new_token_ids) for output in outputs]
    ids = np.array([[token] for output in outputs for token in output.new_token_ids])
    every_row = LogprobsLists(ids, -1.0 * ids, ids[:, 0], [0, *accumulate(counts)])
    packed = every_row.gather_requests([(at, at, counts[at]) for at in asking], len(outputs))
    return EngineCoreOutputs(outputs=outputs, packed_logprobs=packed)


def deliver(dispatcher, *steps):
    """These steps were all waiting at once. Each is an output or a list of them."""
    outputs = [step if isinstance(step, list) else [step] for step in steps]
    asyncio.run(dispatcher.deliver([EngineCoreOutputs(outputs=each) for each in outputs]))


def test_each_output_goes_to_its_own_receiver_and_strays_go_nowhere(dispatcher):
    a, b = Recorder(dispatcher, "a"), Recorder(dispatcher, "b")
    deliver(dispatcher, [out(1), out(2, "b"), out(3, "aborted")])
    deliver(dispatcher, [out(4, "b", finish_reason=FinishReason.STOP, stop_reason=4), out(5)])
    assert a.calls == ["begin", [1], [5]]
    assert b.calls == ["begin", [2], ([4], Ending(truncated=False, stop_token=4))]
    assert list(dispatcher.sequences) == ["a"]


def test_a_large_step_reaches_everyone(dispatcher):
    receivers = [Recorder(dispatcher, str(number)) for number in range(300)]
    deliver(dispatcher, [out(number, str(number)) for number in range(300)])
    assert [each.calls for each in receivers] == [["begin", [number]] for number in range(300)]


def test_a_backlog_is_merged_but_for_first_and_last_outputs(dispatcher):
    a = Recorder(dispatcher, "a")
    deliver(dispatcher, out(1), out(2), out(3))
    deliver(dispatcher, out(4), out(5))
    deliver(dispatcher, out(6), out(7), out(8, finish_reason=FinishReason.LENGTH))
    assert a.calls == ["begin", [1], [2, 3], [4], [5], [6, 7], ([8], Ending(truncated=True))]


def test_outputs_with_logprobs_are_never_merged(dispatcher):
    a = Recorder(dispatcher, "a")
    asyncio.run(dispatcher.deliver([step_with_logprobs([out(token)], [0]) for token in (1, 2, 3)]))
    assert a.calls == ["begin", [1], [2], [3]]


def test_each_output_gets_its_own_rows_of_the_steps_logprobs(dispatcher):
    receivers = [Recorder(dispatcher, str(number)) for number in range(300)]
    outputs = [EngineCoreOutput(str(number), [number] * (1 + number % 3)) for number in range(300)]
    asking = [number for number in range(300) if number % 7 in (1, 2, 4)]
    asyncio.run(dispatcher.deliver([step_with_logprobs(outputs, asking)]))
    for number, receiver in enumerate(receivers):
        assert receiver.scored == (outputs[number].new_token_ids if number in asking else [])


def test_nothing_follows_a_stop_string_in_merged_tokens(dispatcher, aborted):
    a = Recorder(dispatcher, "a", stop_at=2)
    deliver(dispatcher, out(1), out(2), out(3), out(4, finish_reason=FinishReason.LENGTH))
    assert (a.calls, aborted) == (["begin", [1], [2, 3]], ["a"])


def test_merged_tokens_arrive_before_a_failure(dispatcher):
    a = Recorder(dispatcher, "a")
    deliver(dispatcher, out(1), out(2), out(3, finish_reason=FinishReason.ERROR))
    assert a.calls == ["begin", [1], [2], (500, "engine_error")]


@pytest.mark.parametrize("backlog", [False, True])
def test_a_receiver_that_breaks_harms_no_other(dispatcher, aborted, backlog):
    a, b = Recorder(dispatcher, "a", break_at=2), Recorder(dispatcher, "b")
    steps = [[out(token), out(token, "b")] for token in (1, 2, 3)]
    for waiting in [steps] if backlog else [[step] for step in steps]:
        deliver(dispatcher, *waiting)
    assert (a.calls, aborted) == (["begin", [1], (500, "internal_error")], ["a"])
    assert [token for tokens in b.calls[1:] for token in tokens] == [1, 2, 3]


def test_an_abort_by_the_engine_can_be_retried(dispatcher):
    a = Recorder(dispatcher, "a")
    deliver(dispatcher, out(1, finish_reason=FinishReason.ABORT))
    assert a.calls == [(503, "engine_unavailable")]


def test_a_sequence_that_has_begun_outlasts_an_engine_that_is_told_to_stop(dispatcher, aborted):
    a = Recorder(dispatcher, "a")
    deliver(dispatcher, out(1), EngineCoreOutput("a", [], finish_reason=FinishReason.ABORT))
    assert (a.calls, list(dispatcher.sequences), aborted) == (["begin", [1]], ["a"], ["stopping"])


def test_merged_tokens_are_not_lost_when_delivery_is_cancelled(dispatcher):
    receivers = [Recorder(dispatcher, str(number)) for number in range(200)]
    steps = [EngineCoreOutputs(outputs=[out(token, str(at)) for at in range(200)]) for token in (1, 2, 3)]
    delivery = dispatcher.deliver(steps)
    for _ in range(2):  # It pauses in the middle of each step.
        delivery.send(None)
    delivery.close()
    dispatcher.deliver_all_merged()
    assert (receivers[0].calls, receivers[-1].calls) == (["begin", [1], [2]], ["begin", [1]])


def test_the_failure_token_counts_only_with_a_processor(dispatcher):
    a, b = Recorder(dispatcher, "a", logits_processors=[{"name": "any"}]), Recorder(dispatcher, "b")
    deliver(dispatcher, [out(FAILURE_TOKEN, name, finish_reason=FinishReason.STOP) for name in "ab"])
    assert a.calls == [(500, "processor_error")]
    assert b.calls == ["begin", ([FAILURE_TOKEN], Ending(truncated=False))]


def test_ending_twice_aborts_once(dispatcher, aborted):
    Recorder(dispatcher, "a")
    dispatcher.end("a", finished=False)
    dispatcher.end("a", finished=False)
    assert aborted == ["a"]
