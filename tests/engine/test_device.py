import subprocess
import sys

import pytest

from app.engine import TRACEBACKS_VARIABLE
from app.engine.device import Device, default_stall_seconds


@pytest.mark.parametrize(
    ("vllm_seconds", "fallback", "expected"),
    [(None, False, 330), (None, True, 900), ("20", False, 50), ("3600", False, 3630), ("3600", True, 3630)],
)
def test_a_silent_engine_gets_longer_than_vllm_gives_a_step(monkeypatch, vllm_seconds, fallback, expected):
    monkeypatch.delenv("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", raising=False)
    if vllm_seconds:
        monkeypatch.setenv("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", vllm_seconds)
    assert default_stall_seconds(Device("any", fallback)) == expected


@pytest.mark.parametrize("are_logged", [False, True])
def test_a_new_process_that_loads_our_plug_in_follows_the_setting_for_tracebacks(monkeypatch, are_logged):
    monkeypatch.setenv(TRACEBACKS_VARIABLE, "logged" if are_logged else "hidden")
    code = "import app.engine.plugins.cpu.plugin; 1 / 0"
    log = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "ZeroDivisionError" in log and ("Traceback" in log) == are_logged
