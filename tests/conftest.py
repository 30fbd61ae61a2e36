"""The servers that most tests share, and the division of the tests between two processes."""

import gc
from collections import Counter
from pathlib import Path

import pytest

from tests.support.client import KEYS
from tests.support.templates import XML_TEMPLATE

# The folders of the first process. `runtime`, `model` and `gpu` start vLLM in processes of their own, and
# running them one server at a time keeps the suite within its memory. The others even out the time.
_FIRST_PROCESS = {"runtime", "model", "parsers", "grammar", "engine", "gpu"}
# A process of the tests only grows. So the real servers run early, and a browser and the many tokenizers of
# the prompt tests come once those have ended.
_ORDER = {"runtime": -2, "model": -1, "gpu": -1, "playground": 1, "prompt": 2}


# PyTorch and vLLM leave millions of objects, and at the default threshold they are searched again and again.
gc.set_threshold(100_000, 20, 20)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: _ORDER.get(_folder(item), 0))
    cases = Counter()
    for item in items:
        item.add_marker(pytest.mark.xdist_group("first" if _folder(item) in _FIRST_PROCESS else "second"))
        if sampled := item.get_closest_marker("sampled"):
            if cases[item.function] % sampled.args[0]:
                item.add_marker(pytest.mark.slow)
            cases[item.function] += 1


def _folder(item):
    """The test's folder in `tests`, or in `tests/system`."""
    return next(part for part in item.path.relative_to(Path(__file__).parent).parts if part != "system")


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
