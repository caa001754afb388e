"""An MLA backend in torch, which attends to cached context in blocks of any size.

vLLM's own for a CPU without AMX cannot prefill after cached tokens. It also splits a hybrid model's large
blocks into small ones, which the CPU runner then zeroes under the wrong numbers.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder, MLAAttentionImpl

_QUERIES = 128  # at a time, which keeps the scores' memory linear in the context


class Span(NamedTuple):
    """One sequence of a step. Its queries are its last tokens."""

    rows: slice  # among the step's tokens
    length: int
    blocks: torch.Tensor


class Step(NamedTuple):
    spans: list[Span]
    num_decode_tokens: int = 0  # which vLLM's layer reads, and only context parallelism uses


class LatentImpl(MLAAttentionImpl):  # type: ignore[misc]
    """A cache is [block, token, latent and then rope channels], with or without a head axis of 1."""

    def __init__(self, *, scale: float, kv_lora_rank: int, **_: Any) -> None:
        self.scale, self.kv_lora_rank = scale, kv_lora_rank

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
    ) -> None:
        if not kv_cache.numel():
            return  # a warm-up run, before there is a cache
        (kept,) = torch.where(slot_mapping >= 0)  # vLLM gives padding a negative slot
        slots, size = slot_mapping[kept], kv_cache.shape[-2]
        rows = torch.cat([kv_c_normed, k_pe.flatten(1)], dim=1)
        kv_cache.squeeze(1)[slots // size, slots % size] = rows[kept]

    def forward_mqa(
        self, q: torch.Tensor, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: Step, layer: Any
    ) -> tuple[torch.Tensor, None]:
        """From queries in the cache's own channels to [token, head, latent channel], for any step."""
        output = q.new_zeros(*q.shape[:2], self.kv_lora_rank)
        for rows, length, blocks in attn_metadata.spans:
            # Rows past the sequence's end may hold another layer's old state, which a mask would not hide.
            context = kv_c_and_k_pe_cache[blocks].flatten(0, -2)[:length].float()
            for start in range(rows.start, rows.stop, _QUERIES):
                end = min(start + _QUERIES, rows.stop)
                positions = torch.arange(start, end) + length - rows.stop
                scores = q[start:end].float() @ context.T * self.scale
                scores.masked_fill_(torch.arange(length) > positions[:, None, None], -torch.inf)
                output[start:end] = scores.softmax(-1) @ context[:, : self.kv_lora_rank]
        return output, None


class LatentBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        step, size = common_attn_metadata, self.kv_cache_spec.block_size
        bounds, lengths = pairwise(step.query_start_loc.tolist()), step.seq_lens.tolist()
        spans = [
            Span(slice(*rows), length, table[: -(-length // size)].long())
            for rows, length, table in zip(bounds, lengths, step.block_table_tensor, strict=True)
        ]
        return Step(spans)


class LatentBackend(AttentionBackend):  # type: ignore[misc]
    """The base class takes every block size, so vLLM splits none."""

    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "PORTABLE_MLA"

    @staticmethod
    def get_impl_cls() -> type[LatentImpl]:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type[LatentBuilder]:
        return LatentBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True
