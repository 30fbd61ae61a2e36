import asyncio
import contextlib
from dataclasses import replace

import psutil
import pytest

from app.errors import ApiError
from app.sandbox import Overrun, Sandbox, SandboxLimits
from tests.support.client import wait_until
from tests.support.sandbox_jobs import Jobs, Unforkable

LIMITS = SandboxLimits(cpu_seconds=3, memory_bytes=2**28, max_jobs=3, max_jobs_per_sender=2)


@pytest.fixture(scope="module")
def sandbox():
    sandbox = Sandbox(Jobs, "Hello", limits=LIMITS)
    yield sandbox
    sandbox.close()


@pytest.mark.parametrize("method", ["crash", "abort", "hoard", "overflow_the_stack", "use_up_cpu_time"])
def test_a_job_that_crashes_or_takes_too_much_memory_costs_only_itself(sandbox, method):
    with pytest.raises(Overrun):
        asyncio.run(sandbox.call(method))
    assert asyncio.run(sandbox.call("greet", "Brest")) == ("Hello, Brest", set())


def test_a_slow_job_holds_up_no_other_and_ends_when_it_is_abandoned(sandbox, tmp_path):
    pid_file = tmp_path / "pid"

    async def abandon():
        slow = asyncio.create_task(sandbox.call("spin", pid_file))
        pid = int(await asyncio.to_thread(wait_until, lambda: pid_file.exists() and pid_file.read_text()))
        await sandbox.call("greet", "Brest")
        assert not slow.done()
        job = psutil.Process(pid)
        slow.cancel()
        return job

    job, used = asyncio.run(abandon()), [0]
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_until(lambda: used.append(job.cpu_times().user))
    assert max(used) < LIMITS.cpu_seconds / 2


def test_a_fault_of_ours_is_reported_without_the_clients_text(sandbox):
    text = "secret"
    with pytest.raises(RuntimeError, match="KeyError") as fault:
        asyncio.run(sandbox.call("fail", text))
    assert text not in str(fault.value)


def test_the_fork_server_is_started_again_if_it_is_killed(sandbox):
    sandbox._fork_server.kill()
    sandbox._fork_server.wait()
    assert asyncio.run(sandbox.call("greet", "Brest"))[0] == "Hello, Brest"


def test_one_senders_queue_holds_up_no_other_sender(sandbox):
    async def crowd():
        jobs = [asyncio.create_task(sandbox.call("sleep", sender="a")) for _ in range(50)]
        await asyncio.sleep(0)
        await sandbox.call("greet", "Brest", sender="b")
        assert not any(job.done() for job in jobs)

    asyncio.run(crowd())
    wait_until(lambda: not psutil.Process(sandbox._fork_server.pid).children())
    assert asyncio.run(sandbox.call("greet", "Brest", sender="a"))


def test_a_job_that_gets_no_cpu_time_is_ended_and_is_not_blamed(sandbox, monkeypatch):
    monkeypatch.setattr(sandbox, "_limits", replace(LIMITS, wall_seconds=0.05))
    with pytest.raises(ApiError) as refusal:
        asyncio.run(sandbox.call("sleep"))
    assert refusal.value.status == 503
    wait_until(lambda: not psutil.Process(sandbox._fork_server.pid).children())


def test_a_job_for_which_no_process_can_be_made_is_not_blamed():
    sandbox = Sandbox(Unforkable, limits=LIMITS)
    with contextlib.closing(sandbox):
        with pytest.raises(ApiError) as refusal:
            asyncio.run(sandbox.call("anything"))
        assert refusal.value.status == 503
        assert sandbox._fork_server.poll() is None


def test_large_jobs_and_results_pass_whole(sandbox):
    name = "Brest" * 2**20
    assert asyncio.run(sandbox.call("greet", name))[0] == f"Hello, {name}"


def test_a_job_that_is_too_large_to_read_is_an_overrun():
    sandbox = Sandbox(Jobs, "Hello", limits=replace(LIMITS, memory_bytes=2**23), lazy=True)
    with contextlib.closing(sandbox), pytest.raises(Overrun):
        asyncio.run(sandbox.call("greet", bytes(2**25)))


def test_a_job_that_is_killed_from_outside_is_not_blamed(sandbox):
    with pytest.raises(ApiError) as refusal:
        asyncio.run(sandbox.call("be_killed"))
    assert refusal.value.status == 503


def test_a_lazy_start_outlives_the_job_that_asked_for_it():
    sandbox = Sandbox(Jobs, "Hello", limits=LIMITS, lazy=True)
    assert sandbox._fork_server is None

    async def leave_and_return():
        first = asyncio.create_task(sandbox.call("sleep"))
        await asyncio.sleep(0)
        first.cancel()
        return await sandbox.call("greet", "Brest")

    with contextlib.closing(sandbox):
        assert asyncio.run(leave_and_return())[0] == "Hello, Brest"
