"""The image's optional packages can be installed beside the locked ones."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.system.deploy.chart import DOCKER, ROOT


@pytest.mark.slow
@pytest.mark.parametrize("connector", ["nixl", "lmcache", "mooncake"])
def test_a_connector_resolves_with_the_lock(connector, tmp_path):
    released = re.search(
        r"grep --invert-match --extended-regexp '(.*?)'", (DOCKER / "Dockerfile").read_text()
    )[1]
    locked = (ROOT / "requirements.lock").read_text().splitlines()
    (tmp_path / "kept.txt").write_text("\n".join(line for line in locked if not re.match(released, line)))
    extra = DOCKER / "extras" / f"{connector}.txt"
    pin = re.search(r"^\S+==\S+", extra.read_text(), re.MULTILINE)[0]
    compile = [Path(sys.executable).with_name("uv"), "pip", "compile", "--quiet", "--no-python-downloads"]
    compile += ["--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_39"]
    alone = subprocess.run([*compile, "--no-deps", "-"], input=pin, capture_output=True, text=True)
    if "there is no version of" in alone.stderr:
        pytest.skip(f"This package index lacks {pin}.")
    bounds = ["--constraint", tmp_path / "kept.txt", "--override", DOCKER / "extras" / "overrides.txt"]
    resolved = subprocess.check_output([*compile, ROOT / "pyproject.toml", extra, *bounds], text=True)
    assert {pin, *(line for line in locked if line.startswith(("torch==", "vllm==")))} <= set(
        resolved.split()
    )
