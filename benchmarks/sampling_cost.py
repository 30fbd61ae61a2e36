"""What thinking limits and processors cost a worker: `python -m benchmarks.sampling_cost [--device cuda]`.

Steps are laid out as in vLLM's GPU runner, with 1,024 rows of 152,000 logits. It needs neither vLLM nor a
model: PyTorch, NumPy, pydantic, msgspec and referencing are enough.
Exits with 1 if a step allocates more than 64 MiB, or takes more than 50 us with nothing due.
"""

import argparse
import sys
import time
from functools import partial
from statistics import median

import torch

from tests.support.full_batch import LOADS, MAX_MIB, WORD, FullBatch

MAX_IDLE_US = 50


def seconds(work, device, times=1):
    """The CPU time of the host, and the time until the device has finished too."""
    wait = partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    wait()
    cpu, wall = time.thread_time(), time.perf_counter()
    for _ in range(times):
        work()
    cpu = time.thread_time() - cpu
    wait()
    return cpu / times, (time.perf_counter() - wall) / times


def load_tokenizer(model):
    from transformers import AutoTokenizer  # Only this option needs it.

    return AutoTokenizer.from_pretrained(model)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--tokenizer", type=load_tokenizer, help="a model's, in place of a made-up one")
    arguments = parser.parse_args()
    device = arguments.device
    torch.set_num_threads(1)
    batch = FullBatch(device, arguments.tokenizer)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"PyTorch {torch.__version__} on {hardware}")

    for family in ("qwen_xml", "hermes", "granite3_2"):
        host, _ = seconds(partial(batch.worker.add, 0, [WORD], thinking=batch.limit(1, family)), device)
        print(f"{'first limited request, ' + family:40}{host * 1e3:8.1f} ms")

    step = batch.next_step(budget=10_000)
    idle = median(seconds(step, device, times=2000)[0] for _ in range(9)) * 1e6
    print(f"{'a step with nothing due':40}{idle:8.1f} us")

    peaks = []
    for name, load in LOADS.items():
        peaks.append(batch.peak_mib(batch.next_step(**load)))
        line = f"{name:40}{peaks[-1]:8.1f} MiB"
        if device.type == "cuda":  # On a CPU, the time of tensor work says nothing.
            host, total = seconds(batch.next_step(**load), device)
            line += f"{host * 1e3:8.1f} ms on the host{total * 1e3:8.1f} ms in all"
        print(line)
    return max(peaks) > MAX_MIB or idle > MAX_IDLE_US


if __name__ == "__main__":
    sys.exit(main())
