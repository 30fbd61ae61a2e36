from types import SimpleNamespace
from unittest import mock

import pytest

from app.engine.launch import lone_engine


@pytest.fixture
def runs_here(monkeypatch):
    """On CUDA, unless a change says otherwise."""
    for name in ("VLLM_ENABLE_V1_MULTIPROCESSING", "VLLM_ENABLE_CUDA_COMPATIBILITY"):
        monkeypatch.delenv(name, raising=False)

    def ask(*, is_cuda=True, has_used_cuda=False, needs_dp_coordinator=False, **changes):
        platform = SimpleNamespace(is_cuda=lambda: is_cuda, is_out_of_tree=lambda: False)
        monkeypatch.setattr(lone_engine, "current_platform", platform)
        monkeypatch.setattr("torch.cuda.is_initialized", lambda: has_used_cuda)
        monkeypatch.setattr(lone_engine, "numa_utils", mock.MagicMock())
        parallel = {
            "data_parallel_size": 1,
            "data_parallel_size_local": 1,
            "data_parallel_backend": "mp",
            **dict.fromkeys(["use_ray", "enable_elastic_ep", "local_engines_only", "numa_bind"], False),
        }
        config = SimpleNamespace(
            parallel_config=SimpleNamespace(**parallel | changes), needs_dp_coordinator=needs_dp_coordinator
        )
        return lone_engine.can_run_here(config)

    return ask


def test_one_ordinary_engine_runs_in_the_host(runs_here):
    assert runs_here()


@pytest.mark.parametrize(
    "change",
    [
        {"data_parallel_size": 2},
        {"data_parallel_size_local": 0},
        {"data_parallel_backend": "ray"},
        {"use_ray": True},
        {"enable_elastic_ep": True},
        {"local_engines_only": True},
        {"needs_dp_coordinator": True},
        {"numa_bind": True},
        {"has_used_cuda": True},
        {"is_cuda": False},
    ],
    ids=str,
)
def test_any_other_is_left_to_vllms_launcher(runs_here, change):
    assert not runs_here(**change)


@pytest.mark.parametrize("name", ["VLLM_ENABLE_V1_MULTIPROCESSING", "VLLM_ENABLE_CUDA_COMPATIBILITY"])
def test_a_variable_can_ask_for_a_new_process(runs_here, monkeypatch, name):
    monkeypatch.setenv(name, "1")
    assert not runs_here()
