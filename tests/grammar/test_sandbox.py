import asyncio
import contextlib
import pickle

import psutil
import pytest

from app.grammar.sandbox import CPU_SECONDS, Overrun, Sandbox
from tests.grammar.jobs import Jobs
from tests.support.client import wait_until


@pytest.fixture(scope="module")
def sandbox():
    sandbox = Sandbox(Jobs, "Hello")
    yield sandbox
    sandbox.close()


def call(sandbox, method, *arguments):
    return sandbox.call(pickle.dumps((method, arguments)))


@pytest.mark.parametrize("method", ["crash", "hoard"])
def test_a_job_that_crashes_or_takes_too_much_memory_costs_only_itself(sandbox, method):
    with pytest.raises(Overrun):
        asyncio.run(call(sandbox, method))
    assert asyncio.run(call(sandbox, "greet", "Brest")) == ("Hello, Brest", set())


def test_a_slow_job_holds_up_no_other_and_ends_when_it_is_abandoned(sandbox, tmp_path):
    pid_file = tmp_path / "pid"

    async def abandon():
        slow = asyncio.create_task(call(sandbox, "spin", pid_file))
        pid = int(await asyncio.to_thread(wait_until, lambda: pid_file.exists() and pid_file.read_text()))
        await call(sandbox, "greet", "Brest")
        assert not slow.done()
        job = psutil.Process(pid)
        slow.cancel()
        return job

    job, used = asyncio.run(abandon()), [0]
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_until(lambda: used.append(job.cpu_times().user))
    assert max(used) < CPU_SECONDS / 2


def test_a_fault_of_ours_is_reported_without_the_clients_text(sandbox):
    text = "secret"
    with pytest.raises(RuntimeError, match="KeyError") as fault:
        asyncio.run(call(sandbox, "fail", text))
    assert text not in str(fault.value)


def test_the_template_is_started_again_if_it_is_killed(sandbox):
    sandbox._template.kill()
    sandbox._template.wait()
    assert asyncio.run(call(sandbox, "greet", "Brest"))[0] == "Hello, Brest"
