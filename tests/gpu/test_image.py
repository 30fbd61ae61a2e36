import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

DOCKERFILE = Path(__file__).parents[2] / "docker" / "Dockerfile"


@pytest.mark.slow
def test_the_command_that_installs_kernels_needs_no_gpu_and_picks_the_locked_version():
    words = re.search(r"^RUN .*python (-m flashinfer .*)", DOCKERFILE.read_text(), re.MULTILINE)[1].split()
    planned = subprocess.check_output([sys.executable, *words, "--dry-run"], text=True)
    for package in ("flashinfer-cubin", "flashinfer-jit-cache"):
        assert f"{package}=={version('flashinfer-python')}" in planned
