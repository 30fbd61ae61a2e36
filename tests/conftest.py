"""The servers that most tests share, which cases `make test` runs, and in which of its two processes.

A test that is marked `sampled(n)` has every n-th of its cases in `make test`, and the others are slow. The
sample's number says where to begin. It changes with the commit, so that each case comes up in time, and
`TEST_SAMPLE` sets it. Any n numbers in a row cover all the cases.
"""

import gc
import os
import subprocess
import zlib
from collections import defaultdict
from pathlib import Path

import pytest

from app.heap import trim_heap
from tests.support.client import KEYS
from tests.support.templates import XML_TEMPLATE

_TESTS = Path(__file__).parent
# The folders of the first process. `runtime`, `model` and `gpu` start vLLM in processes of their own, and
# running them one server at a time keeps the suite within its memory. The others even out the time.
_FIRST_PROCESS = {"runtime", "model", "parsers", "grammar", "engine", "gpu", "store", "generation", "pooling"}
# A process of the tests only grows. So the real servers run early, and a browser and the many tokenizers of
# the prompt tests come once those have ended.
_ORDER = {"runtime": -2, "model": -1, "gpu": -1, "playground": 1, "prompt": 2}


# PyTorch and vLLM leave millions of objects, and at the default threshold they are searched again and again.
gc.set_threshold(100_000, 20, 20)


def pytest_configure():
    # The workers inherit it, and so agree even if a commit is made while they start.
    os.environ["TEST_SAMPLE"] = os.environ.get("TEST_SAMPLE") or str(zlib.crc32(_revision()))


def pytest_report_header():
    return f"TEST_SAMPLE={os.environ['TEST_SAMPLE']}"


def pytest_terminal_summary(terminalreporter, exitstatus):
    if exitstatus == pytest.ExitCode.TESTS_FAILED:
        terminalreporter.write_line(f"To run the same cases again, set {pytest_report_header()}.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: _ORDER.get(_folder(item), 0))
    sampled = defaultdict(list)
    for item in items:
        item.add_marker(pytest.mark.xdist_group("first" if _folder(item) in _FIRST_PROCESS else "second"))
        if marker := item.get_closest_marker("sampled"):
            sampled[item.function, marker.args[0]].append(item)
    for (_, stride), cases in sampled.items():
        stride = min(stride, len(cases))  # So one always runs, as does a case that is asked for by name.
        for index, item in enumerate(cases):
            if (index - int(os.environ["TEST_SAMPLE"])) % stride:
                item.add_marker(pytest.mark.slow)


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """Give back what a folder's servers and tokenizers have left, which the next folder has no use for."""
    if nextitem is None or _folder(nextitem) != _folder(item):
        gc.collect()
        trim_heap()


def _revision():
    """The commit's hash or, where git can't give one, the app's source itself."""
    try:
        return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=_TESTS, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return b"".join(path.read_bytes() for path in sorted(_TESTS.parent.glob("app/**/*.py")))


def _folder(item):
    """The test's folder in `tests`, or in `tests/system`."""
    return next(part for part in item.path.relative_to(_TESTS).parts if part != "system")


@pytest.fixture
def unmerged_steps(monkeypatch):
    """A front-end that falls behind merges steps, so the clock would decide how deltas are cut."""
    monkeypatch.setattr("app.engine.client.dispatch._BACKLOG_STEPS", 10**9)


def local_server(*flags, **options):
    from tests.support.local_server import LocalServer  # It imports vLLM, which many tests can do without.

    return LocalServer(*flags, **options)


@pytest.fixture(scope="session")
def hermes():
    """SmolLM3's tokenizer and template: the model opens its own think block and writes JSON calls."""
    with local_server() as server:
        yield server


@pytest.fixture(scope="session")
def xml():
    """With Qwen3.6's template: the prompt opens the block and calls are XML."""
    with local_server(*XML_TEMPLATE) as server:
        yield server


@pytest.fixture(scope="session")
def keyed(tmp_path_factory):
    """As an operator would run it: with keys, other names and tight limits."""
    key_file = tmp_path_factory.mktemp("keys") / "keys.txt"
    key_file.write_text(f"{KEYS['ada']} name=ada\n{KEYS['capped']} name=capped max_sequences=2\n")
    flags = [
        *("--api-key", KEYS["unnamed"], "--api-key-file", key_file),
        *("--served-model-name", "pilot", "harbour", "--allowed-origins", '["https://app.example"]'),
        *("--max-num-queued-reqs", 8, "--max-num-queued-tokens", 6000, "--max-body-bytes", 2**20),
        *("--max-stream-buffer-bytes", 2**18, "--client-timeout", 3, "--sse-keep-alive-interval", 1),
        *("--max-thinking-tokens", 5000, "--reasoning-field", "both"),
    ]
    with local_server(*flags, key=KEYS["ada"]) as server:
        yield server
