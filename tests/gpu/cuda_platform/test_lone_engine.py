"""A worker finds the same whether its engine runs in the host, or is spawned by vLLM's launcher."""

import json
import os
from unittest import mock

import pytest

from app.cli.flags import parse_serve_flags
from app.engine.launch.pipe_messages import Stage
from app.engine.launch.process_group import EngineGroup
from tests.gpu.cuda_platform.checkpoints import write_checkpoint

pytestmark = pytest.mark.slow

SEPARATE = "VLLM_ENABLE_V1_MULTIPROCESSING"
# Each launch has its own.
VARYING = (SEPARATE, "VLLM_RPC_BASE_PATH")


def found_by_worker(words, report, variables):
    """Returns the number of processes between this one and the worker's, and the other facts."""
    words = [*words, "--worker-cls", "tests.gpu.cuda_platform.reporting_worker.Worker"]
    with mock.patch.dict(os.environ, variables | {"WORKER_REPORT": str(report)}, clear=True):
        group = EngineGroup(*parse_serve_flags(words))
    try:
        assert group.reports.recv().stage is Stage.CONFIGURED
        assert group.reports.recv().reason.startswith("The engine did not start")
    finally:
        group.end(0)
    facts = json.loads(report.read_text())
    report.unlink()
    facts |= {name: value for name, value in facts.pop("environment").items() if name not in VARYING}
    # OpenCV adds its folder in each process that imports it.
    facts["LD_LIBRARY_PATH"] = list(dict.fromkeys(facts["LD_LIBRARY_PATH"].split(":")))
    return facts.pop("ancestors").index(os.getpid()), facts


@pytest.mark.parametrize("workers", ["1", "2"])
def test_it_only_saves_a_process(with_driver, tmp_path, workers):
    words = [write_checkpoint(tmp_path, "dense"), "--tensor-parallel-size", workers]
    depth, facts = found_by_worker(words, tmp_path / "report", with_driver)
    spawned_depth, spawned_facts = found_by_worker(words, tmp_path / "report", with_driver | {SEPARATE: "1"})
    assert facts == spawned_facts
    assert depth == spawned_depth - 1
