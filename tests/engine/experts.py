"""What vLLM's CPU build lacks to share experts between data-parallel ranks, as accelerators do.

With it, the connectors run under vLLM's real waves and dummy steps. Ranks load it as a worker extension.
"""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts


class SharedExperts:
    pass


def all_gatherv(self, tensors, dim=0, sizes=None):
    assert dim == 0
    wholes = [tensor.new_zeros(sum(sizes), *tensor.shape[1:]) for tensor in tensors]
    for whole, tensor in zip(wholes, tensors, strict=True):
        whole.split(sizes)[self.rank_in_group].copy_(tensor)
        torch.distributed.all_reduce(whole, group=self.cpu_group)
    return wholes


def reduce_scatterv(self, tensor, dim=0, sizes=None):
    assert dim == 0
    total = tensor.clone()
    torch.distributed.all_reduce(total, group=self.cpu_group)
    return total.split(sizes)[self.rank_in_group]


def apply(self, *, topk_weights, topk_ids, expert_map, **rest):
    """The kernel takes every expert for a local one, so those of other ranks are given no weight."""
    local = expert_map[topk_ids.long()]
    weights, ids = topk_weights * (local >= 0), local.clamp(min=0).to(topk_ids.dtype)
    _apply(self, topk_weights=weights, topk_ids=ids, expert_map=None, **rest)


_apply, CPUUnquantizedExperts.apply = CPUUnquantizedExperts.apply, apply
CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
