"""What a full step costs, as far as that isn't a time. `benchmarks/sampling_cost.py` has the times."""

import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.full_batch import LOADS, MAX_MIB, OUTPUT_LENGTH, ROWS, WORD, FullBatch


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += 1
        return operation(*args, **kwargs or {})


def operations_in(work):
    with Operations() as counted:
        work()
    return counted.count


@pytest.fixture(scope="module")
def batch():
    return FullBatch("cpu")


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("all budgets due", ROWS),
        # A processor takes long on a CPU. One copy of these rows would already be over the limit.
        ("all of them, with drafts", 128),
        *(pytest.param(name, ROWS, marks=pytest.mark.slow) for name in LOADS if "chosen" in LOADS[name]),
    ],
)
def test_a_step_fits_in_the_memory_that_vllm_leaves(batch, name, rows):
    assert 1 < batch.peak_mib(batch.next_step(**LOADS[name], rows=rows)) <= MAX_MIB
    if "budget" in LOADS[name]:  # Every row had its token forced.
        assert (batch.logits[:rows, WORD] == -torch.inf).all()


def test_limits_that_are_not_due_cost_no_tensor_work(batch):
    assert operations_in(batch.next_step(budget=OUTPUT_LENGTH + 2)) == 0


def test_closed_reasoning_costs_tensor_work_in_one_step_only(batch):
    worker, limit = batch.worker, batch.limit(budget=2)
    for slot in range(ROWS):
        worker.add(slot, [WORD], [WORD, *limit.closer, WORD], thinking=limit)
    context = worker.context({slot: [] for slot in range(ROWS)})
    first, second = (operations_in(lambda: worker.editor.apply(batch.logits, context)) for _ in range(2))
    assert first > 0 and second == 0


@pytest.mark.slow
def test_the_benchmark_needs_neither_vllm_nor_a_model():
    code = "import sys, benchmarks.sampling_cost; assert not {'vllm', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
