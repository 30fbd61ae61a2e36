"""The adapter on a stand-in for the GPU worker, with steps laid out as vLLM's model runner lays them out."""

import logging
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcRequestState

from app.engine.logits import Processors, adapter, limit_thinking
from app.engine.logits.registry import PROCESSORS_KEY
from tests.support.cpu_engine import FAILURE_TOKEN
from tests.support.processors import SPECS, seen
from tests.support.templates import SMOLLM3

SLOTS, MAX_LENGTH, MAX_DRAFTS = 4, 128, 3


class Worker:
    def __init__(self, tokenizer, device):
        self.vocab_size, self.device = len(tokenizer), torch.device(device)
        self.histories = {}
        self.states = LogitsProcRequestState(
            self.device,
            SLOTS,
            self.vocab_size,
            all_token_ids=SimpleNamespace(gpu=None),
            prompt_len=SimpleNamespace(np=np.zeros(SLOTS, np.int32)),
            prefill_len=SimpleNamespace(np=np.zeros(SLOTS, np.int32)),
            total_len=None,
        )
        config = SimpleNamespace(
            num_speculative_tokens=MAX_DRAFTS,
            max_concurrent_batches=2,
            additional_config={PROCESSORS_KEY: SPECS},
            model_config=None,
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(adapter, "cached_tokenizer_from_config", lambda _: tokenizer)
            self.adapter = adapter.Adapter(config, self.states)

    def add(self, slot, prompt, output=(), *, thinking=None, chosen=None, **options):
        """With output, this is how a preempted request returns."""
        params = SamplingParams(**options)
        if thinking:
            limit_thinking(params, thinking)
        choices = [{"name": name, "args": args} for name, args in (chosen or {}).items()]
        Processors.attach(params, Processors(SPECS).choose(choices), f"r{slot}", FAILURE_TOKEN)
        self.histories[slot] = [*prompt, *output]
        self.states.prompt_len.np[slot] = len(prompt)
        self.states.prefill_len.np[slot] = len(self.histories[slot])
        return self.adapter.add_request(slot, params)

    def step(self, drafts, *, prefilled=None, optimism=0, masked=()):
        """`drafts` maps slots, in batch order, to their drafts; `prefilled` to where a prefill stands."""
        committed = torch.full(
            (SLOTS, MAX_LENGTH), 77, dtype=torch.int32
        )  # Stale tokens lie past each history.
        rows, bounds = [], []
        for slot, drafted in drafts.items():
            history = self.histories[slot]
            committed[slot, : len(history)] = torch.tensor(history)
            length = (prefilled or {}).get(slot, len(history))
            rows += [
                (slot, n, token, length - 1 + n) for n, token in enumerate([history[length - 1], *drafted])
            ]
            bounds.append(length + len(drafted) + optimism)
        self.states.all_token_ids.gpu = committed.to(self.device)
        slots, offsets, inputs, positions = torch.tensor(rows, dtype=torch.int32, device=self.device).T
        order = np.array(list(drafts), np.int32)
        mapping = torch.from_numpy(order).to(self.device)
        ctx = LogitsContext(
            slots, mapping, order, offsets, inputs, positions.long(), np.array(bounds, np.int32)
        )
        logits = torch.zeros(len(rows), self.vocab_size)
        logits[:, list(masked)] = -torch.inf
        return self.adapter.apply(logits.to(self.device), ctx)

    def forced(self, drafts, **options):
        """For each row, the one token it can sample, or None where it has a choice."""
        logits = self.step(drafts, **options).numpy()
        assert np.isfinite(logits.max(axis=1)).all()
        return [int(row.argmax()) if (row > row.max() - 100).sum() == 1 else None for row in logits]


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On a busy machine, threads make these many small operations far slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM3)


@pytest.fixture
def worker(tokenizer):
    seen.clear()
    return _worker(tokenizer, "cpu")


@pytest.fixture
def blind_worker(tokenizer):
    """Its tensors hold no values, so anything that would wait for a GPU raises."""
    return _worker(tokenizer, "meta")


# Shared between tests, as slots are between requests.
_worker = cache(Worker)


@pytest.fixture
def caplog(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    return caplog
