"""The stub engine's routed experts and sampling masks. Each shows its token and position."""

import base64
import io
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
from vllm.v1.outputs import SamplingMaskLists


class StubAux:
    # Of every stub engine, and those that are started later. No layers means no experts.
    layers = 0
    gives_masks = False

    @classmethod
    def add_to(cls, output, request):
        """Fill in an output as vLLM's scheduler does, once `request` has its new tokens."""
        written = len(output.new_token_ids)
        if cls.layers:
            tokens = list(request.all_token_ids)
            start = len(tokens) - written - 1
            if written == request.num_output_tokens:
                start = request.sampling_params.routed_experts_prompt_start
            output.routed_experts = experts_of(tokens, start)
        if cls.gives_masks:
            masks = masks_of(list(request.output_token_ids))[-written:]
            offsets = np.cumsum([0, *map(len, masks)])
            lists = SamplingMaskLists(np.concatenate(masks).astype(np.int32), offsets)
            output.new_sampling_mask = lists.slice_request(0, written)


def experts_of(tokens, start=0):
    """A row for each of `tokens` from `start`, but the last."""
    rows = np.array([[at, tokens[at] % 2**16] for at in range(start, len(tokens) - 1)], np.uint16)
    return rows.reshape(-1, 1, 2) + np.arange(StubAux.layers, dtype=np.uint16)[:, None]


def masks_of(output):
    return [[token, *range(at % 3)] for at, token in enumerate(output)]


def read_experts(choice):
    """As vLLM's documentation reads them."""
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"], validate=True)))


@contextmanager
def giving(*servers, layers=0, masks=False):
    """Have local servers run as under --enable-return-routed-experts, --return-sampling-mask, or both."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(StubAux, layers=layers, gives_masks=masks))
        for core in (server.core for server in servers):
            core.service.serving()[1]._inputs._prototypes.clear()
            for checkpoint in (core.model.checkpoint, core.connector._checkpoint):
                patch = mock.patch.multiple(checkpoint, experts_bytes=4 * layers, gives_masks=masks)
                stack.enter_context(patch)
        yield
