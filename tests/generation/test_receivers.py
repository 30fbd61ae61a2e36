"""A choice's outputs wait while its prompt is scored."""

import asyncio
import threading

import pytest

from app.engine.sampling_options import Sampling
from app.errors import ApiError
from app.generation.generation import Generation
from app.generation.task import Caller, Task
from app.keys import ANONYMOUS
from tests.generation.test_generation import Listener
from tests.support.local_server import LocalService, on_loop
from tests.support.replay import say


@pytest.fixture(scope="module")
def core():
    core = LocalService()
    on_loop(core.attach())
    yield core
    on_loop(core.detach())


async def scored_by(core, monkeypatch, score):
    """A generation of two choices whose prompt `score` scores, and its listener."""
    monkeypatch.setattr(Generation, "_score_prompt", lambda self, choices, rows: score())
    task = Task(prompt=[say("red green blue")], n=2, sampling=Sampling(prompt_logprobs=0))
    generation, listener = await core.service.prepare(task, Caller(ANONYMOUS, "id", 0)), Listener()
    generation.subscribe(listener)
    await core.service.start(generation)
    return generation, listener


def test_outputs_wait_for_the_scores_and_keep_their_order(core, monkeypatch):
    async def scenario():
        may_finish = threading.Event()
        _, listener = await scored_by(core, monkeypatch, may_finish.wait)
        # The stub runs in the order of arrival, so the first has all its outputs when a longer one ends.
        later, its_listener = await core.service.prepare(longer, Caller(ANONYMOUS, "id", 0)), Listener()
        later.subscribe(its_listener)
        await core.service.start(later)
        await its_listener.ended
        heard_before = listener.text
        may_finish.set()
        assert (await listener.ended, heard_before, listener.text) == (None, "", "red green blue" * 2)

    longer = Task(prompt=[say(" on", repeat=10)])
    on_loop(scenario())


@pytest.mark.parametrize(("raised", "status"), [(ApiError("No."), 400), (KeyError(), 500)])
def test_a_failure_to_score_fails_the_request(core, monkeypatch, raised, status):
    def score():
        raise raised

    async def scenario():
        _, listener = await scored_by(core, monkeypatch, score)
        error = await asyncio.wait_for(listener.ended, 60)
        assert (error.status, listener.text) == (status, "")

    on_loop(scenario())
