"""A pytest plug-in that points vLLM's server tests at the servers of `vllm_run.py`.

It runs in the process of vLLM's tests, where `tests` is vLLM's package, so it imports nothing of ours. It
asks the process that started it which tests to run and on what, and tells it the results.
"""

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from multiprocessing.connection import Connection
from types import SimpleNamespace

import pytest

_PARENT = Connection(int(os.environ["VLLM_SUITE_CONNECTION"]))
# What a test's file may import to load a model by its name, and what it gets instead.
_SWAPS = {}
_running = None


def _ask(question, *arguments):
    _PARENT.send((question, arguments))
    return _PARENT.recv()


def _model():
    return _ask("model", _running)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests():
    """Swap the names before any of vLLM's test files imports them."""
    import tests.utils
    import vllm.config
    import vllm.tokenizers
    from transformers import AutoTokenizer
    from vllm.transformers_utils import repo_utils

    class Launcher(tests.utils.RemoteOpenAIServer):
        """Starts nothing, since servers are shared. Each test gets its own address when it asks for one."""

        uds = None

        def __init__(self, model, vllm_serve_args, *, env_dict=None, **_):
            changed = {name: value for name, value in (env_dict or {}).items() if os.getenv(name) != value}
            self._wish = list(vllm_serve_args), changed

        def __exit__(self, *_):
            pass

        @property
        def url_root(self):
            return _ask("url", _running, *self._wish)

        @property
        def port(self):
            return int(self.url_root.rpartition(":")[2])

    get_tokenizer, model_config = vllm.tokenizers.get_tokenizer, vllm.config.ModelConfig

    tests.utils.RemoteOpenAIServer = Launcher
    tests.utils.multi_gpu_only = lambda **_: pytest.mark.skip("It needs GPUs.")
    _SWAPS[get_tokenizer] = lambda *_, **__: get_tokenizer(_model())
    _SWAPS[model_config] = lambda *_, **__: model_config(_model())
    _SWAPS[AutoTokenizer] = SimpleNamespace(
        from_pretrained=lambda *_: AutoTokenizer.from_pretrained(_model())
    )
    # Fixtures download their models and adapters ahead of the server.
    repo_utils.hf_api = lambda: SimpleNamespace(snapshot_download=lambda *_, **__: "not-downloaded")
    # Some check that the package of vLLM's tool server is there. No such server runs.
    sys.modules["gpt_oss"] = module_from_spec(ModuleSpec("gpt_oss", None))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    for module in {item.module for item in items}:
        for original, swapped in _SWAPS.items():
            if getattr(module, original.__name__, None) is original:
                setattr(module, original.__name__, swapped)
    by_name = {item.nodeid: item for item in items}
    items[:] = [by_name[name] for name in _ask("choose", list(by_name))]


def pytest_runtest_logstart(nodeid):
    global _running
    _running = nodeid


def pytest_runtest_logreport(report):
    if not report.passed:
        _ask("note", report.nodeid, report.longreprtext or "skipped")
    elif report.when == "call":
        _ask("note", report.nodeid, None)
