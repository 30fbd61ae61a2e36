import asyncio
import threading

import pytest

from app import work
from app.work import FairSemaphore, checkpoint, in_thread


def served_order(senders, count, per_sender):
    """The order in which these senders' jobs get a permit, when all arrive at once."""

    async def run():
        semaphore, order = FairSemaphore(count, per_sender), []

        async def job(sender):
            async with semaphore.held(sender):
                order.append(sender)
                await asyncio.sleep(0)

        await asyncio.gather(*map(job, senders))
        return "".join(order)

    return asyncio.run(run())


def test_a_long_queue_is_only_its_senders():
    assert served_order("aaaaaabbc", 1, 1) == "aabcabaaa"


def test_a_permit_is_left_for_a_sender_that_comes_later():
    assert served_order("aaaab", 3, 2).startswith("aab")


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_cancelled_waiter_loses_no_permit(turns):
    async def run():
        semaphore = FairSemaphore(1, 1)

        async def job():
            async with semaphore.held("a"):
                await asyncio.sleep(0)

        first, second = asyncio.create_task(job()), asyncio.create_task(job())
        for _ in range(turns):  # It still waits, has just been given the permit, or holds it.
            await asyncio.sleep(0)
        second.cancel()
        await asyncio.gather(first, second, return_exceptions=True)
        await asyncio.wait_for(job(), 30)

    asyncio.run(run())


def test_a_cancelled_thread_has_stopped_when_its_caller_goes_on():
    began, ended = threading.Event(), threading.Event()

    def endless():
        began.set()
        try:
            while True:
                checkpoint()
        finally:
            ended.set()

    async def run():
        task = asyncio.create_task(in_thread(endless))
        await asyncio.to_thread(began.wait)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert ended.is_set()

    asyncio.run(run())


def test_a_thread_has_its_requests_work_and_passes_on_its_error():
    async def run():
        own = work.Work("a", memory=None)
        work.CURRENT.set(own)
        assert await in_thread(work.CURRENT.get) is own
        with pytest.raises(ZeroDivisionError):
            await in_thread(divmod, 1, 0)

    asyncio.run(run())
