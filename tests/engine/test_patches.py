from types import SimpleNamespace

import pytest

from app.engine import patches
from app.errors import StartupError


def test_every_target_is_in_the_pinned_vllm(monkeypatch):
    monkeypatch.setattr(patches.logger, "warning", pytest.fail)
    patches.check_vllm()


@pytest.mark.parametrize("target", ["vllm.sampling_params:SamplingParams.renamed", "vllm.moved:Anything"])
def test_a_target_that_has_gone_stops_the_start(target, monkeypatch):
    monkeypatch.setattr(patches, "TARGETS", (target,))
    with pytest.raises(StartupError, match=f"{target}.*Install vllm=={patches.pinned_version()}"):
        patches.check_vllm()


@pytest.mark.parametrize(("suffix", "is_other"), [("+cu129", False), ("rc1", True), (".1", True)])
def test_another_version_is_named_at_the_start(suffix, is_other, monkeypatch):
    warnings = []
    monkeypatch.setattr(patches.logger, "warning", lambda text, *values: warnings.append(text % values))
    monkeypatch.setattr(patches.metadata, "version", lambda _: patches.pinned_version() + suffix)
    patches.check_vllm()
    assert [suffix in warning for warning in warnings] == [True] * is_other


def test_a_client_that_has_changed_is_not_patched_in_silence():
    client = SimpleNamespace(resources=SimpleNamespace(output_socket=SimpleNamespace(recv_multipart=None)))
    with pytest.raises(StartupError, match="input_socket"):
        patches.take_over_messages(client, receive=None, send=None, queue=None)
