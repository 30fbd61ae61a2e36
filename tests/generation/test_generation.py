"""A generation's life, with no HTTP."""

import asyncio
import gc
import weakref

import pytest

from app.engine.sampling_options import Sampling
from app.errors import ApiError
from app.generation.task import Caller, Task
from app.keys import ANONYMOUS
from tests.support.local_server import LocalService, on_loop
from tests.support.replay import say

ENDLESS = say(" on", repeat=20_000)


class Listener:
    def __init__(self):
        self.text = ""
        self.heard = asyncio.Event()
        self.ended = asyncio.get_running_loop().create_future()

    def deliver(self, choice, deltas):
        self.text += "".join(delta.text for delta in deltas)
        self.heard.set()

    def end(self, error):
        self.ended.set_result(error)


@pytest.fixture(scope="module")
def core():
    return LocalService()


@pytest.fixture
def run(core):
    """Runs a coroutine, and checks that it leaves nothing held."""
    on_loop(core.attach())
    yield on_loop
    held = dict(core.service.runs), core.service.admission.sequences
    on_loop(core.detach())
    assert held == ({}, 0)


async def prepared(core, *prompts, **fields):
    generation = await core.service.prepare(Task(prompt=prompts, **fields), Caller(ANONYMOUS, "id", 0))
    listener = Listener()
    generation.subscribe(listener)
    return generation, listener


def test_the_service_owns_it_until_it_ends_and_it_keeps_its_tokens(core, run):
    async def scenario():
        generation, listener = await prepared(core, say("red green blue pink", step=3), stop=[" bl"])
        assert core.service.runs == {generation.view.id: generation}
        await core.service.start(generation)
        assert await listener.ended is None
        (choice,) = generation.view.choices
        assert (listener.text, core.model.decode(choice.token_ids)) == ("red green", "red green blue")

    run(scenario())


def test_it_runs_until_its_last_subscriber_leaves(core, run):
    async def scenario():
        generation, first = await prepared(core, ENDLESS)
        second = Listener()
        generation.subscribe(second)
        await core.service.start(generation)
        await first.heard.wait()
        generation.unsubscribe(first)
        second.heard.clear()
        await second.heard.wait()
        assert len(second.text) > len(first.text) and not generation.closed
        generation.unsubscribe(second)
        assert generation.closed and not second.ended.done()

    run(scenario())


def test_it_goes_to_the_engine_that_is_there_when_it_starts(core, run):
    async def scenario():
        task = Task(prompt=[say("red"), say("green")])  # A batch is planned in a thread.
        preparing = asyncio.create_task(core.service.prepare(task, Caller(ANONYMOUS, "id", 0)))
        await asyncio.sleep(0)
        await core.detach()
        await core.attach()
        generation, listener = await preparing, Listener()
        generation.subscribe(listener)
        await core.service.start(generation)
        assert (await listener.ended, len(core.stub.received)) == (None, 2)

    run(scenario())


def test_one_that_is_left_before_it_starts_never_reaches_the_engine(core, run):
    async def scenario():
        left, listener = await prepared(core, ENDLESS)
        left.unsubscribe(listener)
        await core.service.start(left)
        served, listener = await prepared(core, say("a"))
        await core.service.start(served)
        await listener.ended
        assert len(core.stub.received) == 1

    run(scenario())


def test_a_lost_engine_fails_every_generation(core, run):
    async def scenario():
        pairs = [await prepared(core, prompt, n=2) for prompt in (ENDLESS, say("a b c", crash=2))]
        for generation, _ in pairs:
            await core.service.start(generation)
        assert [(await listener.ended).code for _, listener in pairs] == ["engine_unavailable"] * 2

    run(scenario())


def test_what_vllm_refuses_is_raised_at_the_start(core, run):
    async def scenario():
        generation, listener = await prepared(core, say("a"), sampling=Sampling(allowed_token_ids=[10**7]))
        with pytest.raises(ApiError, match="allowed_token_ids"):
            await core.service.start(generation)
        generation.unsubscribe(listener)

    run(scenario())


def test_the_task_is_not_changed_by_what_is_clamped(core, run):
    async def scenario():
        task = Task(prompt=[say("a")], n=9, max_tokens=10**6)
        generation = await core.service.prepare(task, Caller(ANONYMOUS, "id", 0))
        generation.close()
        assert list(generation.view.adjusted) == ["n", "max_tokens"]
        assert (task.n, task.adjusted, len(generation.view.choices)) == (9, {}, 4)

    run(scenario())


def test_it_is_freed_without_the_cycle_collector(core, run):
    async def scenario():
        generation, listener = await prepared(core, say("a b"))
        listener.generation = generation
        await core.service.start(generation)
        await listener.ended
        core.service.flush_metrics()
        return weakref.ref(generation)

    gc.disable()
    try:
        assert run(scenario())() is None
    finally:
        gc.enable()
