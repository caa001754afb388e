"""Kimi delta attention: vLLM's own projections, weights and state, around a recurrence in torch."""

from itertools import pairwise

import torch
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

_NORM_EPSILON = 1e-6  # of the queries' and keys' unit length, as in the GPU kernels


class DeltaAttention(KimiGatedDeltaNetAttention):  # type: ignore[misc]
    def _forward(
        self,
        mixed_qkv: torch.Tensor,
        g1: torch.Tensor,
        g2: torch.Tensor,
        beta: torch.Tensor,
        core_attn_out: torch.Tensor,
    ) -> None:
        """The one method that needs a GPU. `g1` is the forget gate and `g2` the output gate, both raw."""
        output = core_attn_out[0].zero_()
        # A warm-up run has no metadata, or none for recurrent layers.
        step = (get_forward_context().attn_metadata or {}).get(self.prefix)
        if step is None:
            return
        histories, states = self.kv_cache
        if is_conv_state_dim_first():
            histories = histories.transpose(1, 2)
        decay, strength = self._log_decay(g1[0]).exp(), beta[0].float().sigmoid()
        blocks = step.non_spec_state_indices_tensor.tolist()
        for sequence, (start, end) in enumerate(pairwise(step.non_spec_query_start_loc.tolist())):
            if start == end:
                continue
            rows, history, state = slice(start, end), histories[blocks[sequence]], states[blocks[sequence]]
            # vLLM leaves this out when all go on from a state, be it their own, cached or received.
            if step.has_initial_state is not None and not step.has_initial_state[sequence]:
                history.zero_()
                state.zero_()
            qkv = convolve(mixed_qkv[rows], self.conv1d.weight[:, 0], history)
            query, key, value = qkv.view(end - start, 3, -1, self.head_dim).unbind(1)
            output[rows] = recur(query, key, value, decay[rows], strength[rows], state)
        output.copy_(self.o_norm(output, g2))

    def _log_decay(self, gate: torch.Tensor) -> torch.Tensor:
        gate, rate = gate.float() + self.dt_bias.view(-1, self.head_dim), self.A_log.exp()[:, None]
        bound: float | None = self.gate_lower_bound
        log_decay: torch.Tensor = (
            -rate * functional.softplus(gate) if bound is None else bound * torch.sigmoid(rate * gate)
        )
        return log_decay


def convolve(rows: torch.Tensor, weight: torch.Tensor, history: torch.Tensor) -> torch.Tensor:
    """A causal convolution of each channel, then SiLU, as float32 [token, channel].

    `weight` is [channel, tap]. `history` holds the `taps - 1` rows before `rows`, and is moved on past them.
    """
    padded = torch.cat([history.float(), rows.float()])
    history.copy_(padded[len(rows) :])
    return functional.silu((padded.unfold(0, weight.shape[1], 1) * weight).sum(-1))


def recur(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    decay: torch.Tensor,
    strength: torch.Tensor,
    state: torch.Tensor,
) -> torch.Tensor:
    """The gated delta rule, a token at a time. It moves `state`, [head, value channel, key channel], on.

    `strength` is [token, head]. The rest and the result are [token, head, channel], all in float32.
    """
    query, key = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _NORM_EPSILON) for x in (query, key))
    query = query * query.shape[-1] ** -0.5
    memory, output = state.float(), torch.empty_like(value)
    for token in range(len(value)):
        memory *= decay[token, :, None]
        error = value[token, :, :, None] - memory @ key[token, :, :, None]
        memory.addcmul_(error * strength[token, :, None, None], key[token, :, None])
        output[token] = (memory @ query[token, :, :, None])[..., 0]
    state.copy_(memory)
    return output
