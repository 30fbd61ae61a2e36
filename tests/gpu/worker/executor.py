"""vLLM's GPU model runner on CPU tensors, behind an executor that the engine core can drive.

The runner builds itself, lays out each step, samples and keeps its state as it does on a GPU. What stands in
for a GPU's parts: the network and the drafter, attention with its block tables, CUDA graphs, and streams.
"""

import random
from concurrent.futures import Future
from unittest import mock

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from app.engine.plugins.cpu.executor import CpuExecutor, Worker
from tests.gpu.worker.toy_model import ToyNetwork, encode


class Drafter(BaseSpeculator):
    """Mostly drafts the right token, so that limits and grammars take hold in the middle of a step.

    Otherwise it drafts what the network wishes, which only those can stop, or it closes the reasoning early.
    """

    def __init__(self, config, device, states):
        # For each request's id, its prompt and the output that it should get.
        self.right_tokens = {}
        self._count = config.num_speculative_tokens
        self._states = states
        self._network = ToyNetwork()
        self._random = random.Random(0)

    def propose(self, batch, *_, **__):
        return torch.tensor([self._draft(request_id) for request_id in batch.req_ids])

    def _draft(self, request_id):
        slot = self._states.req_id_to_index[request_id]
        length = int(self._states.total_len.gpu[slot])
        tokens = [int(self._states.last_sampled_tokens[slot])]
        for position in range(length, length + self._count):
            wish = self._network.wish_after(tokens[-1])
            right = self.right_tokens.get(request_id, [])[position : position + 1] or [wish]
            tokens += self._random.choices([*right, wish, *encode("</think>")], [6, 3, 1])
        return tokens[1:]

    def init_cudagraph_manager(self, mode):
        """It has no graphs."""

    def capture(self):
        """It has no graphs."""


class _Graphs:
    def dispatch(self, num_reqs, num_tokens, *_, **__):
        """A step is padded to the size of a graph. This pads it too, by one request."""
        return BatchExecutionDescriptor(CUDAGraphMode.NONE, num_tokens, num_reqs + 1)


class _Runner(model_runner.GPUModelRunner):
    def initialize_kv_cache(self, config):
        """Only the scheduler has a cache, which it fills, shares and takes away as usual."""
        self.kv_cache_config = config
        self.block_tables = self.kv_block_zeroer = mock.Mock()
        self.attn_groups = []
        self.cudagraph_manager = _Graphs()
        self.model_state.prepare_attn = lambda *_, **__: {}

    def prepare_attn(self, batch):
        return (), torch.zeros(1, batch.num_tokens)


class _GpuWorker(Worker):
    def __init__(self, config):
        self._config = config
        only_rank = mock.Mock(is_first_rank=True, is_last_rank=True)
        with mock.patch.multiple(
            model_runner,
            get_pp_group=lambda: only_rank,
            init_speculator=Drafter,
            DeviceMemoryProfiler=lambda: mock.MagicMock(**{"__enter__.return_value.consumed_memory": 0}),
        ):
            self.runner = _Runner(config, torch.device("cpu"))
            self.runner.load_model(model=ToyNetwork())

    def initialize_from_config(self, caches):
        self.runner.initialize_kv_cache(caches[0])

    def execute_model(self, step):
        return self.runner.execute_model(step)

    def sample_tokens(self, grammar):
        return self.runner.sample_tokens(grammar).get_output()

    def take_draft_token_ids(self):
        return self.runner.take_draft_token_ids()


class InterpretedExecutor(CpuExecutor):
    def _init_executor(self):
        self._worker = _GpuWorker(self.vllm_config)
        self.drafter = self._worker.runner.speculator

    @classmethod
    def supports_async_scheduling(cls):
        return True

    def sample_tokens(self, grammar_output, non_block=False):
        done = Future()
        done.set_result(self._worker.sample_tokens(grammar_output))
        return done if non_block else done.result()
