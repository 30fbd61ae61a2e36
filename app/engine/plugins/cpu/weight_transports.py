"""How a trainer's tensors reach the CPU executor: the nearest to vLLM's back ends that runs without a GPU.

`sparse_disk` reads vLLM's own files, so its trainer needs no change. For `nccl` the calls, the rendezvous and
the ranks are vLLM's, but each tensor is broadcast by Gloo. A trainer then uses `trainer_init` and
`broadcast_tensors` in place of the two functions of vLLM's that need CUDA.
"""

import json
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
from safetensors import safe_open
from torch.distributed import PrefixStore, ProcessGroupGloo
from vllm.config import ParallelConfig
from vllm.distributed.weight_transfer.nccl_common import (
    NCCLWeightTransferInitInfo,
    stateless_init_metadata_group,
)
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferUpdateInfo
from vllm.distributed.weight_transfer.sparse_disk_engine import SparseDiskWeightTransferInitInfo, patch_file

from app.engine.plugins.cpu.weight_writer import WeightWriter
from app.logs import logger

# As long as vLLM waits at the rendezvous.
_TIMEOUT = timedelta(seconds=300)
_PATCH_FORMAT = "sparse_disk/1"


class GlooGroup:
    """A trainer and its workers. Making one waits until all have come."""

    def __init__(self, address: str, port: int, rank: int, world_size: int) -> None:
        # As in vLLM's communicator, through which TRL closes the rendezvous.
        self.group = stateless_init_metadata_group(address, port, rank, world_size)
        options = ProcessGroupGloo._Options()
        # By default Gloo listens at the address of the machine's name, which the others may not reach.
        options._devices = [ProcessGroupGloo.create_device(hostname=_own_address_towards(address, port))]
        options._timeout = _TIMEOUT
        self._gloo = ProcessGroupGloo(PrefixStore("gloo", self.group.store), rank, world_size, options)

    def broadcast(self, tensor: torch.Tensor, src: int) -> None:
        """Send a contiguous tensor, or receive into one. It goes as bytes, since Gloo lacks some dtypes."""
        self._gloo.broadcast(tensor.view(-1).view(torch.uint8), src).wait()


def trainer_init(init_info: Mapping[str, Any], rank: int = 0) -> GlooGroup:
    """Join the workers, while /init_weight_transfer_engine is called with the same `init_info`."""
    return GlooGroup(init_info["master_address"], init_info["master_port"], rank, init_info["world_size"])


def broadcast_tensors(
    iterator: Iterable[tuple[str, torch.Tensor]],
    group: GlooGroup,
    src: int = 0,
    post_iter_func: Callable[[tuple[str, torch.Tensor]], torch.Tensor] = lambda item: item[1],
) -> None:
    """Send named tensors, while /update_weights is called with their names, dtypes and shapes."""
    for item in iterator:
        group.broadcast(post_iter_func(item).detach().cpu().contiguous(), src)


class BroadcastReceiver:
    """The worker's side of `nccl`. The tensors come one by one, whatever `packed` says."""

    def __init__(self, init_info: dict[str, Any], parallel: ParallelConfig) -> None:
        info = NCCLWeightTransferInitInfo(**init_info)
        if info.master_address is None or info.master_port is None:
            raise ValueError("nccl_unique_id_b64 needs a GPU. Give master_address and master_port.")
        logger.warning("On the CPU, the trainer must send the weights by Gloo. See docs/weights.md.")
        rank = info.rank_offset + parallel.data_parallel_index
        self._group = GlooGroup(info.master_address, info.master_port, rank, info.world_size)
        self._senders = info.rank_offset
        # A call without names repeats the last one of its sender.
        self._last: dict[int, NCCLWeightTransferUpdateInfo] = {}

    def receive(self, update_info: dict[str, Any], writer: WeightWriter) -> None:
        info = NCCLWeightTransferUpdateInfo(**update_info)
        if info.src >= self._senders:
            raise ValueError(f"src is {info.src}, which is no rank of the trainer's.")
        self._last[info.src] = info = info if info.names else self._last.get(info.src, info)
        for name, dtype, shape in zip(info.names, info.dtype_names, info.shapes, strict=True):
            tensor = torch.empty(shape, dtype=getattr(torch, dtype))
            self._group.broadcast(tensor, info.src)
            writer.write(name, tensor)


class PatchReceiver:
    """The worker's side of `sparse_disk`: the checkpoint, and then each version's patches in turn."""

    def __init__(self, init_info: dict[str, Any], parallel: ParallelConfig) -> None:
        self._info = SparseDiskWeightTransferInitInfo(**init_info)

    def receive(self, update_info: dict[str, Any], writer: WeightWriter) -> None:
        # vLLM keeps a second copy of the weights, in case sleep has discarded them. Here they are read again.
        writer.write_checkpoint()
        for version in range(self._info.base_version + 1, update_info["version"] + 1):
            for name, indices, values in _patches_in(str(patch_file(self._info.patch_dir, version))):
                writer.patch(name, indices, values)


RECEIVERS: dict[str, type[BroadcastReceiver | PatchReceiver]] = {
    "nccl": BroadcastReceiver,
    "sparse_disk": PatchReceiver,
}


def _patches_in(path: str) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each patched tensor's name, with flat indices and their new values."""
    with safe_open(path, framework="pt") as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != _PATCH_FORMAT:
            raise ValueError(f"{path} is no file of patches.")
        # The patches of one dtype are a group, and lie end to end in two tensors.
        starts: dict[int, int] = {}
        for patch in json.loads(metadata["patches"]):
            group = patch["group"]
            start = starts.get(group, 0)
            starts[group] = end = start + patch["count"]
            indices, values = (file.get_slice(f"{group}.{part}")[start:end] for part in ("indices", "values"))
            yield patch["name"], indices, values


def _own_address_towards(address: str, port: int) -> str:
    """This machine's address on the way to another. Nothing is sent."""
    family, _, _, _, target = socket.getaddrinfo(address, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])
