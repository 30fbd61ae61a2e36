import subprocess
import sys

import pytest

from tests.gpu.cuda_platform.checkpoints import write_checkpoint
from tests.gpu.cuda_platform.stub_driver import FAULT_VARIABLE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def lost(with_driver, tmp_path_factory):
    folder = tmp_path_factory.mktemp("restart")
    command = [
        sys.executable,
        "-m",
        "tests.gpu.cuda_platform.lose_the_gpu",
        write_checkpoint(folder, "dense"),
    ]
    variables = with_driver | {FAULT_VARIABLE: str(folder / "fault")}
    variables |= {"VLLM_LOGGING_LEVEL": "WARNING", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=1200, check=True)


def test_a_restart_never_falls_back_to_the_cpu(lost):
    *starts, failure = lost.stdout.splitlines()
    assert starts == ["on a GPU"]
    assert failure.startswith("The GPU on which the server started is no longer found. Check the driver.")


def test_the_engine_failed_without_a_traceback(lost):
    assert "EngineCore failed to start" in lost.stderr
    assert "Traceback" not in lost.stderr
