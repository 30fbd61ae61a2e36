import json

import pytest

from app.check.check_command import check


@pytest.fixture
def plain_surroundings(monkeypatch):
    """For a check that runs in the test's process."""
    for name in ("PREFRONTAL_API_KEY", "VLLM_API_KEY", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("app.check.metrics_checks._POLL_SECONDS", 0.01)
    monkeypatch.setattr("app.check.suite._POLL_SECONDS", 0.01)
    # Loading the system's authorities would take most of each test's time, and no test trusts them.
    monkeypatch.setenv("SSL_CERT_FILE", "/dev/null")


@pytest.fixture
def run(capsys, plain_surroundings):
    """Runs the command with --json, and returns its object. `checks` is keyed by name."""

    def run(url, *flags):
        status = check([url, "--json", *map(str, flags)])
        report = json.loads(capsys.readouterr().out)
        assert status == (0 if report["ok"] else 1)
        return report | {"checks": {each["name"]: each for each in report["checks"]}}

    return run
