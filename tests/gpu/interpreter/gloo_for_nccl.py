"""Gives vLLM's NCCL weight transfer a communicator that runs on Gloo, in a worker or in a trainer.

All else is vLLM's own code: the rendezvous, the packing of tensors, and the loaders.
"""

from contextlib import nullcontext

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  vLLM's own stand-ins for streams and events.
from vllm.distributed.weight_transfer import nccl_common

from app.engine.plugins.cpu.weight_transports import GlooGroup


class _Communicator(GlooGroup):
    device = torch.device("cpu")

    def __init__(self, address, port, rank, world_size, device):
        super().__init__(address, port, rank, world_size)

    def broadcast(self, tensor, src, stream=None):
        super().broadcast(tensor, src)

    def destroy(self):
        """Its sockets go with the object."""


def install():
    nccl_common.stateless_init_process_group = _Communicator
    torch.accelerator.current_device_index = lambda: None
    torch.accelerator.device_index = lambda index: nullcontext()
