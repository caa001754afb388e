"""Kimi's multi-head latent attention, which rotates nothing: the KDA layers carry position."""

from typing import Any

import torch
from torch import nn
from vllm.distributed import divide, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.layernorm import RMSNorm

from kvbaton.plugins.kimi_k3.backend import LatentBackend, Step
from kvbaton.plugins.kimi_k3.linear import column, replicated, row


class CachedAttention(MLAAttention):  # type: ignore[misc]
    """vLLM's layer, for its cache spec, its write and its calls to the connector."""

    def forward_impl(
        self,
        q: torch.Tensor,
        k_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Step | None,
        output: torch.Tensor,
        **_: Any,
    ) -> torch.Tensor:
        """The step's own rows are in the cache by now, so prefill too can work on the latent alone."""
        if attn_metadata is None:
            return output.zero_()
        own, shared = q[..., : self.qk_nope_head_dim], q[..., self.qk_nope_head_dim :]
        query = torch.cat([torch.einsum("thk,hkl->thl", own, self.W_UK_T), shared], dim=-1)
        latent = self.impl.forward_mqa(query, kv_cache, attn_metadata, self)[0]
        return output.copy_(torch.einsum("thl,hlv->thv", latent, self.W_UV).flatten(1))


class LatentAttention(nn.Module):
    def __init__(self, config: Any, vllm_config: Any, prefix: str) -> None:
        super().__init__()
        hidden, heads, epsilon = config.hidden_size, config.num_attention_heads, config.rms_norm_eps
        self._config = config
        self._key_width = config.qk_nope_head_dim + config.qk_rope_head_dim
        if config.q_lora_rank is None:
            self.q_proj = column(hidden, heads * self._key_width)
        else:
            self.q_a_proj = replicated(hidden, config.q_lora_rank)
            self.q_a_layernorm = RMSNorm(config.q_lora_rank, epsilon)
            self.q_b_proj = column(config.q_lora_rank, heads * self._key_width)
        self.kv_a_proj_with_mqa = replicated(hidden, config.kv_lora_rank + config.qk_rope_head_dim)
        self.kv_a_layernorm = RMSNorm(config.kv_lora_rank, epsilon)
        self.kv_b_proj = column(config.kv_lora_rank, heads * (config.qk_nope_head_dim + config.v_head_dim))
        self.g_proj = column(hidden, heads * config.v_head_dim) if config.mla_use_output_gate else None
        self.o_proj = row(heads * config.v_head_dim, hidden)
        self.attn = CachedAttention(
            num_heads=divide(heads, get_tensor_model_parallel_world_size()),
            scale=self._key_width**-0.5,
            qk_nope_head_dim=config.qk_nope_head_dim,
            qk_rope_head_dim=config.qk_rope_head_dim,
            v_head_dim=config.v_head_dim,
            q_lora_rank=config.q_lora_rank,
            kv_lora_rank=config.kv_lora_rank,
            kv_b_proj=self.kv_b_proj,
            cache_config=vllm_config.cache_config,
            prefix=f"{prefix}.attn",
            attn_backend=LatentBackend,
        )

    def forward(self, hidden: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        config = self._config
        if config.q_lora_rank is None:
            query = self.q_proj(hidden)
        else:
            query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden)))
        latent, shared = self.kv_a_proj_with_mqa(hidden).split(
            [config.kv_lora_rank, config.qk_rope_head_dim], dim=-1
        )
        attended = self.attn(
            query.unflatten(1, (-1, self._key_width)),
            self.kv_a_layernorm(latent.contiguous()),
            shared[:, None],
            output_shape=(len(hidden), self.attn.num_heads * config.v_head_dim),
        )
        if self.g_proj is not None:
            attended = attended * self.g_proj(hidden).sigmoid()
        output: torch.Tensor = self.o_proj(attended)
        return output
