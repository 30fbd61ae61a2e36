import asyncio
import threading
from unittest.mock import Mock, call

import pytest

from app.errors import ApiError
from app.generation.receivers import hold_until_scored


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


def test_outputs_wait_for_the_scores_and_keep_their_order():
    async def scenario():
        both, scored, may_finish = Mock(), [], threading.Event()
        first, second = hold_until_scored(
            [both.a, both.b], lambda rows: (may_finish.wait(), scored.append(rows))
        )
        second.begin(16, None)
        second.advance([1], None, None)
        first.begin(0, "rows")
        first.advance([2], None, None)
        assert both.mock_calls == [call.b.begin(16, None), call.a.begin(0, None)]
        assert (first.output(), second.output()) == ([2], [1])
        may_finish.set()
        await until(lambda: both.a.advance.called)
        second.advance([3], None, None)
        assert scored == ["rows"]
        assert [each.args[0] for each in both.mock_calls[2:]] == [[1], [2], [3]]
        assert second.output() is both.b.output()

    asyncio.run(scenario())


@pytest.mark.parametrize(("raised", "status"), [(ApiError("No."), 400), (KeyError(), 500)])
def test_a_failure_to_score_fails_the_request(raised, status):
    async def scenario():
        receiver = Mock()
        (held,) = hold_until_scored([receiver], Mock(side_effect=raised))
        held.begin(0, None)
        held.advance([1], None, None)
        await until(lambda: receiver.fail.called)
        assert (receiver.fail.call_args.args[0].status, receiver.advance.called) == (status, False)

    asyncio.run(scenario())
