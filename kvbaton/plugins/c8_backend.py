"""vLLM's attention-backend interface around `kernels.attention`."""

import dataclasses
import os
from typing import Any, NoReturn

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

from kvbaton.calibration import scales
from kvbaton.engine.identity import weights_folder
from kvbaton.engine.versions import FULL, SLIDING, kind_of
from kvbaton.errors import KvbatonError
from kvbaton.kernels.attention import MULTIPLE, Batch, C8Attention
from kvbaton.kv_transfer.planes import heads_of_rank
from kvbaton.spec.cache import SCALES_VARIABLE


def _refuse(what: str) -> NoReturn:
    raise KvbatonError(
        f"a C8 cache on a CPU cannot serve {what}: set decode.kvCache (--decode-kv-cache) to auto"
    )


class C8Impl(AttentionImpl):  # type: ignore[misc]
    c8: C8Attention  # given by the builder, which is the first to know the layer's name

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        **others: Any,
    ) -> None:
        unmet = {
            "sliding-window attention": sliding_window is not None,
            "ALiBi": alibi_slopes is not None,
            "a soft cap on attention's logits": bool(logits_soft_cap),
            f"{attn_type} attention": attn_type != AttentionType.DECODER,
            "KV shared between layers": kv_sharing_target_layer_name is not None,
            f"heads of {head_size} channels, which is no multiple of {MULTIPLE}": head_size % MULTIPLE != 0,
            f"an engine with --kv-cache-dtype {kv_cache_dtype}": kv_cache_dtype != "auto",
            **{f"attention with {name}": value is not None for name, value in others.items()},
        }
        for what in filter(unmet.get, unmet):
            _refuse(what)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor
    ) -> None:
        self.c8.write(cache, key, value, slots)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Batch | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is not None:  # a warm-up has none
            self.c8.attend(kv_cache, query, attn_metadata, output)
        return output


class C8Builder(AttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if vllm_config.speculative_config and vllm_config.speculative_config.uses_draft_model():
            _refuse("a draft model, whose layers would take the target's scales")
        model, source = vllm_config.model_config, os.environ[SCALES_VARIABLE]
        geometry = scales.Geometry.of(model.hf_text_config.to_dict())
        layers = scales.load(source, geometry, weights=weights_folder(vllm_config), dtype=model.dtype)
        total, ranks = model.get_total_num_kv_heads(), vllm_config.parallel_config.tensor_parallel_size
        heads = heads_of_rank(total, get_tensor_model_parallel_rank(), ranks)
        for name in layer_names:
            impl = vllm_config.compilation_config.static_forward_context[name].impl
            number = scales.layer_number(name)
            found = layers[number].scales if number in layers else {}
            shape = (total, impl.head_size)
            both = [scales.check(f"{name}'s {plane} scale", found.get(plane), None, shape) for plane in "KV"]
            # As vllm-ascend does it: the scale is rounded to the model's dtype, and so is its reciprocal.
            inverses = torch.stack(both)[:, heads.start : heads.stop].to(model.dtype).reciprocal()
            impl.c8 = C8Attention(inverses, impl.num_heads // impl.num_kv_heads, impl.scale)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        step = common_attn_metadata
        if step.causal is not True:
            _refuse("non-causal attention")
        return Batch(step.query_start_loc, step.seq_lens, step.block_table_tensor)


class C8Backend(AttentionBackend):  # type: ignore[misc]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CPU_ATTN"

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        """A long context is summed in parts, whose number depends on how many sequences the step has."""
        return False

    @staticmethod
    def get_impl_cls() -> type[C8Impl]:
        return C8Impl

    @staticmethod
    def get_builder_cls() -> type[C8Builder]:
        return C8Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(MULTIPLE)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        """vLLM's `--kv-cache-dtype` has no plain int8, so this is where the cache gets its dtype."""
        if (kind := SLIDING if getattr(spec, "sliding_window", None) else kind_of(spec)) != FULL:
            _refuse(kind)
        if spec.head_size_v != spec.head_size:
            _refuse(f"keys of {spec.head_size} channels with values of {spec.head_size_v}")
        return dataclasses.replace(spec, dtype=torch.int8)


class NoLatentBackend(C8Backend):
    @staticmethod
    def get_name() -> str:
        """The first thing that an MLA layer asks."""
        _refuse("multi-head latent attention (MLA)")
