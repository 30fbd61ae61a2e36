"""The timeout is for a database that has stalled, not for work that is long."""

import asyncio
import threading
import time

import pytest

from app import work
from app.store.database.database import Job, JobQueue
from app.store.database.transaction import PROGRESS_ROWS
from tests.support.stores import in_event_loop


@in_event_loop
async def test_work_that_stalls_is_interrupted_and_what_waits_behind_it_never_runs():
    queue, interrupted, ran = JobQueue("test", 1, timeout=0.05), threading.Event(), []
    has_stalled, may_return = threading.Event(), threading.Event()

    def stall(job):
        with job.interruptible_by(interrupted.set):
            has_stalled.set()
            may_return.wait(60)

    first = asyncio.create_task(queue.run(stall))
    for _ in range(2):
        await asyncio.sleep(0)
    has_stalled.wait(60)  # This holds up the loop, so the timeout can't come before the thread has begun.
    results = await asyncio.gather(first, queue.run(ran.append), return_exceptions=True)
    may_return.set()
    assert [type(result) for result in results] == [TimeoutError] * 2
    assert interrupted.is_set() and ran == []


@in_event_loop
async def test_in_a_known_stall_only_one_job_waits_long(monkeypatch):
    monkeypatch.setattr("app.store.database.database._STALLED_SECONDS", 0)
    queue, answering = JobQueue("test", 4, timeout=0.05), threading.Event()

    def wait(job):
        return answering.wait(60)

    with pytest.raises(TimeoutError):
        await queue.run(wait)
    queue._timeout = 60
    first = asyncio.create_task(queue.run(wait))
    await asyncio.sleep(0)
    with pytest.raises(TimeoutError):
        await queue.run(wait)
    answering.set()
    assert await first and await asyncio.gather(queue.run(wait), queue.run(wait)) == [True, True]


@pytest.mark.slow
@in_event_loop
async def test_a_queue_that_moves_may_take_longer_than_the_timeout():
    queue = JobQueue("test", 1, timeout=1)
    assert await asyncio.gather(*(queue.run(lambda job: time.sleep(0.05)) for _ in range(40))) == [None] * 40


@pytest.mark.slow
@in_event_loop
async def test_a_pause_of_the_process_itself_is_no_timeout():
    queue, answering = JobQueue("test", 1, timeout=1), threading.Event()
    waiting = asyncio.create_task(queue.run(lambda job: answering.wait(60)))
    await asyncio.sleep(0)
    time.sleep(1.5)
    await asyncio.sleep(0.05)
    answering.set()
    assert await waiting


def test_only_new_rows_start_the_clock_again():
    job = Job()
    job.note_rows(PROGRESS_ROWS)
    assert job.timed_from
    job.timed_from = None
    for rows in (PROGRESS_ROWS, 1, PROGRESS_ROWS + 1):
        job.note_rows(rows)
    assert job.timed_from is None


@in_event_loop
async def test_senders_take_turns_and_a_job_stops_with_its_request():
    queue, interrupted, ran = JobQueue("test", 1, timeout=60), threading.Event(), []

    def stall(job):
        with job.interruptible_by(interrupted.set):
            ran.append("stall")
            interrupted.wait(60)

    async def send(sender, job=None):
        work.CURRENT.set(work.Work(sender, None))
        await queue.run(job or (lambda job: ran.append(work.CURRENT.get().sender)))

    first = asyncio.create_task(send("ada", stall))
    rest = asyncio.gather(*(send("ada") for _ in range(9)), send("bob"))
    while not ran:
        await asyncio.sleep(0.01)
    first.cancel()
    await rest
    assert interrupted.is_set() and ran[:3] == ["stall", "ada", "bob"]
