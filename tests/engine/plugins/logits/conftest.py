import logging
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from app.engine.plugins.logits import thinking_budgets as budgets
from app.generation.served_model import ThinkingLimits
from parsers import Start, get_family
from tests.support.loaded import load
from tests.support.processors import seen
from tests.support.templates import SMOLLM3
from tests.support.worker import Worker


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On a busy machine, threads make these many small operations far slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def tokenizer():
    return load(SMOLLM3)[0]


@pytest.fixture(scope="session")
def vocabulary():
    return load(SMOLLM3)[1]


@pytest.fixture(scope="session")
def limit_of(tokenizer, vocabulary):
    limits = ThinkingLimits(vocabulary, tokenizer.encode)

    def limit_of(family="hermes", start=Start.OPEN, budget=None, answer_at=None):
        return limits.limit(get_family(family), start, has_tools=True, budget=budget, answer_at=answer_at)

    return limit_of


@pytest.fixture
def worker(vocabulary):
    seen.clear()
    return _worker(vocabulary, "cpu")


@pytest.fixture
def blind_worker(vocabulary, monkeypatch):
    """Its tensors hold no values, so anything that would wait for a GPU raises."""
    monkeypatch.setattr(budgets, "Readback", lambda _: SimpleNamespace(has_arrived=lambda: False))
    return _worker(vocabulary, "meta")


# Shared between tests, as slots are between requests.
_worker = cache(Worker)


@pytest.fixture
def caplog(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    return caplog
