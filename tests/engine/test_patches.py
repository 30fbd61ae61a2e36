from types import SimpleNamespace

import pytest

from app.engine import patches
from app.errors import StartupError


def test_every_target_is_in_the_pinned_vllm():
    patches.check_targets(patches.TARGETS + patches.CPU_TARGETS)


@pytest.mark.parametrize("target", ["vllm.sampling_params:SamplingParams.renamed", "vllm.moved:Anything"])
def test_a_target_that_has_gone_stops_the_start(target):
    with pytest.raises(StartupError, match=target):
        patches.check_targets((target,))


def test_a_client_that_has_changed_is_not_patched_in_silence():
    client = SimpleNamespace(resources=SimpleNamespace(output_socket=SimpleNamespace(recv_multipart=None)))
    with pytest.raises(StartupError, match="input_socket"):
        patches.take_over_messages(client, receive=None, send=None, decoder=None, queue=None)
