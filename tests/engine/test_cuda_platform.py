"""CUDA's caches, laid out by vLLM's own allocator and written by its backends' own methods, on the host.

Only the two device operators under those methods have bodies of ours.
"""

from types import SimpleNamespace as Object

import pytest
import torch

from kvbaton.errors import KvbatonError
from kvbaton.kernels.reference import ReferenceKernels

BLOCKS, BLOCK_SIZE, LAYERS = 5, 32, ["first", "second"]


def reshape_and_cache(keys, values, key_cache, value_cache, slots, *rest):
    size = key_cache.shape[1]
    key_cache[slots // size, slots % size], value_cache[slots // size, slots % size] = keys, values


def concat_and_cache(latent, rope, cache, slots, **options):
    cache[slots // cache.shape[1], slots % cache.shape[1]] = torch.cat([latent, rope], dim=1)


def grouped(monkeypatch, **changes):
    from vllm.v1.attention.backends import triton_attn
    from vllm.v1.kv_cache_interface import FullAttentionSpec

    monkeypatch.setattr(triton_attn, "triton_reshape_and_cache_flash", reshape_and_cache)
    impl = object.__new__(triton_attn.TritonAttentionImpl)
    vars(impl).update(
        attn_type="decoder", head_size=64, kv_cache_dtype="auto", _is_per_token_head_quant=False
    )
    fields = {"block_size": BLOCK_SIZE, "num_kv_heads": 2, "head_size": 64, "dtype": torch.bfloat16}
    module = Object(impl=impl, attn_backend=triton_attn.TritonAttentionBackend, _k_scale=1, _v_scale=1)
    return FullAttentionSpec(**fields | changes), module


def latent(monkeypatch, **changes):
    from vllm import _custom_ops
    from vllm.v1.attention.backend import MLAAttentionImpl
    from vllm.v1.kv_cache_interface import MLAAttentionSpec

    monkeypatch.setattr(_custom_ops, "concat_and_cache_mla", concat_and_cache)
    impl = Object(do_kv_cache_update=lambda *args: MLAAttentionImpl.do_kv_cache_update(None, *args))
    fields = {"block_size": BLOCK_SIZE, "num_kv_heads": 1, "head_size": 576, "dtype": torch.bfloat16}
    module = Object(impl=impl, kv_lora_rank=512, qk_rope_head_dim=64, kv_cache_dtype="auto", _k_scale=1)
    return MLAAttentionSpec(**fields | changes), module


def discover(monkeypatch, spec, module, layout="LBNHC", kernel_block_size=None):
    """As rank 1 of 2. It ends with the proof of the layout."""
    from vllm.v1 import kv_cache_interface as interface

    from kvbaton.engine import discovery
    from kvbaton.engine.platforms import platform_of

    layout = interface.KVCacheLayout[layout]
    strides = interface.compute_layout_strides(spec, BLOCKS, len(LAYERS), layout)
    memory = torch.ones(len(LAYERS) * BLOCKS * spec.page_size_bytes, dtype=torch.int8)
    place = interface.KVCacheTensor(
        size=len(memory), layers=LAYERS, layer_stride=strides[0], block_stride=strides[1]
    )
    views = interface.create_kv_cache_views(memory, spec, BLOCKS, layout, place, kernel_block_size)
    sizes = {f"{kind}_parallel_size": 1 for kind in ("pipeline", "decode_context", "prefill_context")}
    config = Object(
        device_config=Object(device_type="cuda"),
        cache_config=Object(cache_dtype="nvfp4"),
        speculative_config=None,
        parallel_config=Object(tensor_parallel_size=2, **sizes),
        model_config=Object(dtype=torch.bfloat16, get_total_num_kv_heads=lambda: 4),
        compilation_config=Object(static_forward_context=dict.fromkeys(LAYERS, module)),
    )
    caches = interface.KVCacheConfig(BLOCKS, [place], [interface.KVCacheGroupSpec(LAYERS, spec)])
    platform = platform_of(config, "decode")
    monkeypatch.setattr(platform, "kernels", ReferenceKernels)
    discovery.check_supported(platform, caches)
    return discovery.discover(platform, caches, dict(zip(LAYERS, views, strict=True)), 1)


@pytest.mark.parametrize(
    ("layout", "kernel_block_size"),
    [
        *((name, None) for name in ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")),
        ("LBNHC", 16),
        ("LBHNC", 8),
    ],
)
@pytest.mark.parametrize(
    ("kind", "planes"),
    [
        (grouped, [("K", 4, 64, False), ("V", 4, 64, False)]),
        (latent, [("latent", 1, 512, False), ("rope", 1, 64, True)]),
    ],
    ids=["grouped", "latent"],
)
def test_what_the_backend_writes_reads_back_in_every_layout(
    monkeypatch, kind, planes, layout, kernel_block_size
):
    cache = discover(monkeypatch, *kind(monkeypatch), layout, kernel_block_size)
    assert [(each.name, each.heads, each.width, each.exact) for each in cache.shard.planes] == planes * 2


def test_a_backend_that_keeps_v_before_k_is_found_out(monkeypatch):
    spec, module = grouped(monkeypatch)
    write = module.impl.do_kv_cache_update
    module.impl.do_kv_cache_update = lambda layer, keys, values, *rest: write(layer, values, keys, *rest)
    with pytest.raises(KvbatonError, match="the layout of K in first"):
        discover(monkeypatch, spec, module)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (grouped, {"dtype": torch.uint8}, r"a quantized cache \(nvfp4\)"),
        (latent, {"dtype": torch.uint8}, r"a quantized cache \(nvfp4\)"),
        (grouped, {"num_head_slots": 4, "state_content_bytes": 128}, r"blocks of \(4, 32, 64\)"),
        (latent, {"head_size": 128}, r"blocks of \(1, 32, 128\)"),
    ],
)
def test_other_contents_are_refused_by_layer(monkeypatch, kind, changes, message):
    with pytest.raises(KvbatonError, match=f"first has a cache kind .*{message}"):
        discover(monkeypatch, *kind(monkeypatch, **changes))
