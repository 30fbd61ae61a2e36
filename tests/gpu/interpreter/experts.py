"""PyTorch in the place of the CUDA kernels and the NCCL calls of a mixture of experts.

With these, data-parallel engines share their experts, and so must take every step together, as on GPUs.
"""

import torch
from torch import distributed
from torch.nn.functional import silu
from vllm import _custom_ops
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod


class Communicator(CpuCommunicator):
    """Adds the collectives for ranks whose batches differ in size."""

    def all_gatherv(self, tensors, dim=0, sizes=None):
        by_rank = [None] * self.world_size
        distributed.all_gather_object(by_rank, [each.clone() for each in tensors], self.cpu_group)
        return [torch.cat(parts, dim) for parts in zip(*by_rank, strict=True)]

    def reduce_scatterv(self, tensor, dim=-1, sizes=None):
        return self.all_reduce(tensor).split(sizes, dim)[self.rank_in_group]


@UnquantizedFusedMoEMethod.register_oot
class _Experts(UnquantizedFusedMoEMethod):
    is_monolithic = False

    def forward_oot(self, layer, x, topk_weights, topk_ids, **_):
        """What this rank's experts add to each token."""
        local_ids = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
        output = torch.zeros_like(x)
        for expert, (gate_and_up, down) in enumerate(zip(layer.w13_weight, layer.w2_weight, strict=True)):
            gate, up = (x @ gate_and_up.T).chunk(2, dim=-1)
            share = (topk_weights * (local_ids == expert)).sum(-1, keepdim=True)
            output += share * ((silu(gate) * up) @ down.T)
        return output


def _topk_softmax(weights, ids, _, router_logits, renormalize, **__):
    weights[:], ids[:] = router_logits.softmax(-1).topk(ids.shape[1])
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)


_custom_ops.topk_softmax = _topk_softmax
