"""The chart's GPU count, against the parallel sizes."""

import json
import sys

import pytest

from tests.support.binaries import run
from tests.support.server import replay_environment
from tests.system.deploy.chart import container, refusal, render

# Arguments for a pod with 8 GPUs, and the tensor-parallel size that uses them all.
FITTING = [
    (["--data-parallel-size", 8], 1),
    (["--data-parallel-size=4"], 2),
    (["--data_parallel_size", "2", "--pipeline_parallel_size=2"], 2),
    (["-dp", 2, "-pp=4"], 1),
    (["-tp", 4, "-dp", "02"], 4),
    (["--tensor-parallel", 2, "--pipeline", 4], 2),
    (["-dp", 8, "-dp", 2], 4),
    (["-dp", 16, "--data-parallel-size-local", 4], 2),
    (["-dpl=2", "-dp=16", "-dpa", "head", "-dpp", 13345], 4),
    (["-dp", 16, "--data-parallel-size-l", 8], 1),
    (["-dp", 16, "--data-parallel-rank", 0], 8),
    (["--prefill-context-parallel-size", 2, "--decode-context-parallel-size", 2], 4),
    (["--nnodes", 2, "-pp", 2], 8),
    (["-n2", "-tp", 16], 16),
    (["--max-model-len", -1, "--enable-expert-parallel"], 8),
]


def arguments(extra, **gpu):
    return container(render({"gpu": {"count": 8} | gpu, "extraArgs": extra}))["args"]


@pytest.mark.sampled(4)
@pytest.mark.parametrize(("extra", "tensor"), FITTING, ids=str)
def test_tensor_parallelism_takes_the_gpus_that_the_other_sizes_leave(extra, tensor):
    assert f"--tensor-parallel-size={tensor}" in arguments(extra)


@pytest.mark.slow
def test_the_engine_reads_the_sizes_as_the_chart_does():
    script = """if True:
        import json, sys
        from app.engine.launch.engine_args import engine_arguments
        from app.cli.flags import parse_serve_flags
        for words in json.load(sys.stdin):
            args = engine_arguments(*parse_serve_flags([*words, "--device=auto"]))
            local = 1 if args.data_parallel_rank is not None else args.data_parallel_size_local
            engine = args.tensor_parallel_size * args.pipeline_parallel_size
            engine *= args.prefill_context_parallel_size
            print("GPUs:", engine * (local or args.data_parallel_size) // args.nnodes)
    """
    commands = json.dumps([arguments(extra) for extra, _ in FITTING])
    printed = run(sys.executable, "-c", script, input=commands, env=replay_environment())
    assert [line for line in printed.splitlines() if line.startswith("GPUs:")] == ["GPUs: 8"] * len(FITTING)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("gpu", "extra", "cause"),
    [
        (
            {"count": 8, "tensorParallelSize": 8},
            ["-dp", 8],
            "gpu.count is 8, but the parallel sizes need 64 GPUs",
        ),
        ({"count": 8, "tensorParallelSize": 4}, [], "need 4 GPUs"),
        ({}, ["--tensor_parallel_size=2"], "need 2 GPUs"),
        ({"count": 8}, ["-pp", 3], "a multiple of 3 GPUs"),
        ({"count": 2}, ["-dp", 8, "-dpl", 4], "a multiple of 4 GPUs"),
        ({"count": 8}, ["-tp", 8, "--nnodes", 2], "on 2 nodes"),
        ({"count": 2}, ["-tp", "two"], "needs a whole number"),
        ({"count": 2}, ["-dp", 0], "needs a whole number"),
        ({"count": 2}, ["-dp"], "needs a whole number"),
        ({"count": 2}, ["--data-parallel-size 2"], "as one word"),
    ],
    ids=str,
)
def test_a_count_that_the_sizes_contradict_is_refused(gpu, extra, cause):
    assert cause in refusal({"gpu": gpu, "extraArgs": extra})


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("gpu", "extra"),
    [
        ({}, ["--config", "/flags.yaml"]),
        ({}, ["-dp", "$(ENGINES)"]),
        ({}, ["-dpl", 0]),
        ({"skipCountCheck": True}, []),
    ],
    ids=str,
)
def test_a_count_that_cannot_be_checked_is_taken_on_trust(gpu, extra):
    assert "--tensor-parallel-size=2" in arguments(extra, tensorParallelSize=2, **gpu)
