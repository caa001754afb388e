"""CUDA's caches, laid out by vLLM's own allocator and written by its backends' own methods, on the host.

Only the three device operators under those methods have bodies of ours, which follow their CUDA source.
"""

from types import SimpleNamespace as Object

import numpy as np
import pytest
import torch

from kvbaton.errors import KvbatonError
from kvbaton.kernels.reference import ReferenceKernels
from kvbaton.kv_transfer import codec
from kvbaton.kv_transfer.planes import geometry
from kvbaton.protocol.messages import Format, Piece

BLOCKS, BLOCK_SIZE, LAYERS = 5, 32, ["first", "second"]
FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
LAYOUTS = [
    *((name, None) for name in ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")),
    ("LBNHC", 16),
    ("LBHNC", 8),
]


def store(cache, slots, rows, dtype="auto", scale=None):
    if dtype in FP8:
        cache, rows = cache.view(torch.uint8), (rows / scale.view(-1, 1)).to(FP8[dtype]).view(torch.uint8)
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows


def reshape_and_cache(keys, values, key_cache, value_cache, slots, dtype, key_scale, value_scale):
    store(key_cache, slots, keys, dtype, key_scale)
    store(value_cache, slots, values, dtype, value_scale)


def concat_and_cache(latent, rope, cache, slots, kv_cache_dtype, scale):
    store(cache, slots, torch.cat([latent, rope], dim=1), kv_cache_dtype, scale)


def quantize_and_cache(keys, cache, slots, group, scale_format):
    assert (group, scale_format) == (keys.shape[1], "ue8m0")
    scales = (keys.float().abs().amax(1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
    size, stored = cache.shape[1], (keys / scales).to(torch.float8_e4m3fn)
    for slot, key, scale in zip(slots.tolist(), stored, scales, strict=True):
        block, row = cache[slot // size].view(-1), slot % size
        block[row * group :][:group] = key.view(torch.uint8)
        block[size * group + row * 4 :][:4] = scale.view(torch.uint8)


def bare(kind, **attributes):
    """One of vLLM's layers, whose constructor needs a GPU."""
    module = object.__new__(kind)
    torch.nn.Module.__init__(module)
    vars(module).update(attributes)
    return module


def engine_config(dtype="auto"):
    cache = Object(block_size=BLOCK_SIZE, cache_dtype=dtype, use_replayssm=False, use_kda_recoverssm=False)
    vars(cache).update(mamba_block_size=BLOCK_SIZE, mamba_page_size_padded=None, mamba_cache_mode="align")
    vars(cache).update(mamba_cache_dtype="auto", mamba_ssm_cache_dtype="float32")
    return Object(cache_config=cache, model_config=Object(dtype=torch.bfloat16), num_speculative_tokens=0)


def grouped(monkeypatch, dtype="auto", scales=(0.3,), **changes):
    from vllm.v1.attention.backends import triton_attn
    from vllm.v1.kv_cache_interface import FullAttentionSpec, SlidingWindowSpec

    monkeypatch.setattr(triton_attn, "triton_reshape_and_cache_flash", reshape_and_cache)
    impl = object.__new__(triton_attn.TritonAttentionImpl)
    vars(impl).update(attn_type="decoder", head_size=64, _is_per_token_head_quant=False)
    vars(impl).update(kv_cache_dtype=dtype, fp8_dtype=FP8.get(dtype))
    module = Object(impl=impl, attn_backend=triton_attn.TritonAttentionBackend, kv_cache_dtype=dtype)
    module._k_scale, module._v_scale = torch.tensor(scales), torch.tensor(0.07)
    fields = {"block_size": BLOCK_SIZE, "num_kv_heads": 2, "head_size": 64}
    fields["dtype"] = torch.bfloat16 if dtype == "auto" else torch.uint8
    return (SlidingWindowSpec if "sliding_window" in changes else FullAttentionSpec)(
        **fields | changes
    ), module


def latent(monkeypatch, dtype="auto", kind=None, **changes):
    from vllm import _custom_ops
    from vllm.model_executor.layers.attention import MLAAttention
    from vllm.v1.attention.backend import MLAAttentionImpl

    monkeypatch.setattr(_custom_ops, "concat_and_cache_mla", concat_and_cache)
    impl = Object(do_kv_cache_update=lambda *args: MLAAttentionImpl.do_kv_cache_update(None, *args))
    widths = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_size": 576} | changes
    module = bare(kind or MLAAttention, impl=impl, kv_cache_dtype=dtype, _k_scale=torch.tensor(0.3), **widths)
    vars(module).update(sliding_window=None, indexer=None, non_causal_multi_token_decode=False)
    return module.get_kv_cache_spec(engine_config(dtype)), module


def kimi_latent(monkeypatch, **changes):
    from vllm.models.kimi_k3.nvidia.mla import MultiHeadLatentAttention

    return latent(monkeypatch, kind=MultiHeadLatentAttention, **changes)


def indexer(monkeypatch, head_dim=132, subclass=False):
    from vllm import _custom_ops
    from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache

    monkeypatch.setattr(_custom_ops, "indexer_k_quant_and_cache", quantize_and_cache)
    kind = type("PooledKeys", (DeepseekV32IndexerCache,), {}) if subclass else DeepseekV32IndexerCache
    module = bare(kind, head_dim=head_dim, dtype=torch.uint8, cache_config=engine_config().cache_config)
    return module.get_kv_cache_spec(None), module


def recurrent(family, ranks, drafts=0, replay=False):
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
    from vllm.models.kimi_k3.nvidia.kda import KimiK3DeltaAttention

    config = engine_config()
    config.cache_config.use_kda_recoverssm = replay
    if family == "KDA":
        module = bare(
            KimiK3DeltaAttention, num_heads=4, head_dim=16, conv_size=4, kda_prefill_backend="triton"
        )
    else:
        module = bare(QwenGatedDeltaNetAttention, num_k_heads=2, num_v_heads=4, conv_kernel_size=4)
        vars(module).update(head_k_dim=8, head_v_dim=16)
    vars(module).update(vars(config), tp_size=ranks, num_spec=drafts)
    return module.get_kv_cache_spec(config), module


def discover(
    monkeypatch, spec, module, layout="LBNHC", kernel_block_size=None, *, rank=1, ranks=2, others=None
):
    """It ends with the proof of the layout. `others` has each rank's K scales, if they differ."""
    from vllm.distributed import parallel_state
    from vllm.model_executor.layers.mamba.abstract import MambaBase
    from vllm.v1 import kv_cache_interface as interface

    from kvbaton.engine import discovery
    from kvbaton.engine.platforms import platform_of

    def all_gather(gathered, own, group):
        is_keys = others and own == torch.tensor(others[rank]).tolist()
        gathered[:] = [torch.tensor(some).tolist() for some in others] if is_keys else [own] * ranks

    monkeypatch.setattr(parallel_state, "_TP", Object(world_size=ranks, cpu_group=None))
    monkeypatch.setattr(torch.distributed, "all_gather_object", all_gather)
    layout = interface.KVCacheLayout[layout]
    strides = interface.compute_layout_strides(spec, BLOCKS, len(LAYERS), layout)
    memory = torch.ones(len(LAYERS) * BLOCKS * spec.page_size_bytes, dtype=torch.int8)
    place = interface.KVCacheTensor(
        size=len(memory), layers=LAYERS, layer_stride=strides[0], block_stride=strides[1]
    )
    views = interface.create_kv_cache_views(memory, spec, BLOCKS, layout, place, kernel_block_size)
    if isinstance(module, MambaBase):
        module.bind_kv_cache(views[1])
    sizes = {f"{kind}_parallel_size": 1 for kind in ("pipeline", "decode_context", "prefill_context")}
    model = Object(dtype=torch.bfloat16, get_total_num_kv_heads=lambda: 4)
    model.hf_text_config = Object(linear_conv_kernel_dim=4)
    config = Object(
        device_config=Object(device_type="cuda"),
        speculative_config=None,
        parallel_config=Object(tensor_parallel_size=ranks, **sizes),
        model_config=model,
        compilation_config=Object(static_forward_context=dict.fromkeys(LAYERS, module)),
    )
    caches = interface.KVCacheConfig(BLOCKS, [place], [interface.KVCacheGroupSpec(LAYERS, spec)])
    platform = platform_of(config, "decode")
    monkeypatch.setattr(platform, "kernels", ReferenceKernels)
    discovery.check_supported(platform, caches)
    return discovery.discover(platform, caches, dict(zip(LAYERS, views, strict=True)), rank)


def planes_of(*names, heads=1, widths=(512, 64), exact=(True, True)):
    return list(zip(names, [heads] * len(names), widths, exact, strict=False))


GROUPED = {"heads": 4, "widths": (64, 64)}
KINDS = {
    "grouped": (grouped, {}, planes_of("K", "V", exact=(False, False), **GROUPED)),
    "window": (grouped, {"sliding_window": 40}, planes_of("K", "V", exact=(False, False), **GROUPED)),
    "fp8": (
        grouped,
        {"dtype": "fp8"},
        planes_of("K (float8_e4m3fn x 0.3)", "V (float8_e4m3fn x 0.07)", **GROUPED),
    ),
    "fp8_e5m2": (
        grouped,
        {"dtype": "fp8_e5m2"},
        planes_of("K (float8_e5m2 x 0.3)", "V (float8_e5m2 x 0.07)", **GROUPED),
    ),
    "latent": (latent, {}, planes_of("latent", "rope", exact=(False, True))),
    "Kimi K3": (kimi_latent, {}, planes_of("latent", "rope", exact=(False, True))),
    "fp8 latent": (
        kimi_latent,
        {"dtype": "fp8"},
        planes_of("latent (float8_e4m3fn x 0.3)", "rope (float8_e4m3fn x 0.3)"),
    ),
    "indexer": (indexer, {}, planes_of("indexer (float8_e4m3fn)", "indexer scale", widths=(128, 1))),
}


@pytest.mark.parametrize(("layout", "kernel_block_size"), LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_what_the_backend_writes_reads_back_in_every_layout(monkeypatch, kind, layout, kernel_block_size):
    make, options, planes = KINDS[kind]
    found = discover(monkeypatch, *make(monkeypatch, **options), layout, kernel_block_size).shard.planes
    assert [(each.name, each.heads, each.width, each.exact) for each in found] == planes * 2
    assert {each.window for each in found} == {options.get("sliding_window", 0)}


def test_a_backend_that_keeps_v_before_k_is_found_out(monkeypatch):
    spec, module = grouped(monkeypatch)
    write = module.impl.do_kv_cache_update
    module.impl.do_kv_cache_update = lambda layer, keys, values, *rest: write(layer, values, keys, *rest)
    with pytest.raises(KvbatonError, match="the layout of K in first"):
        discover(monkeypatch, spec, module)


def test_an_indexer_that_keeps_each_scale_beside_its_keys_is_found_out(monkeypatch):
    from vllm import _custom_ops

    def as_its_shape_says(keys, cache, slots, *rest):
        quantize_and_cache(keys, cache.view(-1, 1, cache.shape[2]), slots, *rest)

    spec, module = indexer(monkeypatch)
    monkeypatch.setattr(_custom_ops, "indexer_k_quant_and_cache", as_its_shape_says)
    with pytest.raises(KvbatonError, match=r"the layout of indexer .* in first"):
        discover(monkeypatch, spec, module)


def test_fp8_is_proved_where_the_write_rounds_towards_zero(monkeypatch):
    """As that of vLLM's CPU build does."""
    spec, module = grouped(monkeypatch, "fp8")

    def truncating(layer, keys, values, cache, slots):
        halves = cache.transpose(1, 2).split(64, dim=3)
        for rows, half, scale in zip((keys, values), halves, (layer._k_scale, layer._v_scale), strict=True):
            steps = ((rows.float() / scale).view(torch.int32) >> 20 << 20).view(torch.float32)
            store(half, slots, steps, "fp8", torch.ones(1))

    module.impl.do_kv_cache_update = truncating
    assert discover(monkeypatch, spec, module).shard.planes[0].exact


def test_fp8_pairs_at_any_tp_size_exactly_when_every_heads_scale_agrees(monkeypatch):
    def stated(scales, rank, ranks):
        others = [scales[at * 4 // ranks :][: max(1, 4 // ranks)] for at in range(ranks)]
        layer = grouped(monkeypatch, "fp8", others[rank], num_kv_heads=len(others[rank]))
        return geometry(discover(monkeypatch, *layer, rank=rank, ranks=ranks, others=others).shard.planes)

    places = [(0, 1), (0, 2), (1, 2), (0, 4), (5, 8)]
    choices = ([0.1, 0.2, 0.3, 0.4], [0.1, 0.2, 0.4, 0.3], [0.1, 0.2, 0.3, 0.5], [0.1] * 4, [0.4] * 4)
    found = [{stated(scales, *place) for place in places} for scales in choices]
    assert [len(some) for some in found] == [1] * len(choices)
    assert len(set.union(*found)) == len(choices)


def send(source, target, tables, rows):
    """The heads that two ranks have in common, as the c8 codec would send them."""
    planes, pieces = source.shard.planes, []
    for index, plane in enumerate(planes):
        if heads := sorted({*source.shard.heads(index)} & {*target.shard.heads(index)}):
            pieces.append(Piece(index, heads[0], len(heads), 0, plane.rows or rows))
    wanted = Format("c8", tuple(plane.dtype for plane in planes), rows)
    (packed, size), (unpacked, _) = (codec.runs(cache.shard, pieces, wanted) for cache in (source, target))
    wire = torch.zeros(size, dtype=torch.uint8)
    assert source.pack(packed, [np.array(tables[0])], wire, None)
    target.unpack(unpacked, [np.array(tables[1])], wire)


@pytest.mark.parametrize("kind", [latent, kimi_latent])
def test_packed_fp8_rows_arrive_whole_in_another_layout(monkeypatch, kind):
    source, target = (
        discover(monkeypatch, *kind(monkeypatch, dtype="fp8_ds_mla"), *layout)
        for layout in (("BLHNC",), ("LBNHC", 16))
    )
    rows = torch.randint(-128, 128, (BLOCK_SIZE, 656), dtype=torch.int8)
    source.pages[1].view[3].view(rows.shape).copy_(rows)
    send(source, target, ([3], [2]), BLOCK_SIZE)
    memory = rows.new_empty(0).set_(target.pages[0].view.untyped_storage())
    assert torch.equal(memory.view(len(LAYERS), BLOCKS, *rows.shape)[1, 2], rows)


@pytest.mark.parametrize("orders", [("SD", "DS"), ("DS", "SD")], ids="{0[0]} to {0[1]}".format)
@pytest.mark.parametrize("sizes", [(2, 1), (1, 2)], ids="{0[0]} to {0[1]}".format)
@pytest.mark.parametrize(("family", "keys"), [("GDN", 16), ("KDA", 64)])
def test_a_state_is_resharded_by_segment_into_a_decode_that_speculates(
    monkeypatch, family, keys, sizes, orders
):
    from vllm.model_executor.layers.mamba import mamba_utils

    generator = torch.Generator().manual_seed(0)
    segments = [torch.randn(3, width, generator=generator).bfloat16() for width in (keys, keys, 64)]
    matrices = torch.randn(4, 16, 16 if family == "KDA" else 8, generator=generator)

    def engine(ranks, order, drafts):
        """For each rank: its cache, its state in block 3, and what vLLM's projections would put there."""
        monkeypatch.setattr(mamba_utils, "get_conv_state_layout", lambda: order)
        for rank in range(ranks):
            spec, module = recurrent(family, ranks, drafts)
            cache = discover(monkeypatch, spec, module, "BLHNC", rank=rank, ranks=ranks)
            conv, state = (part[3] for part in module.kv_cache)
            inputs = torch.cat([segment.chunk(ranks, dim=1)[rank] for segment in segments], dim=1)
            yield (
                cache,
                ((conv.T if order == "DS" else conv)[:3], state),
                (inputs, matrices.chunk(ranks)[rank]),
            )

    prefill, decode = list(engine(sizes[0], orders[0], 0)), list(engine(sizes[1], orders[1], 2))
    for source, parts, values in prefill:
        for part, some in zip(parts, values, strict=True):
            part.copy_(some)
        for target, *_ in decode:
            assert geometry(source.shard.planes) == geometry(target.shard.planes)
            send(source, target, ([3], [3]), 100)
    for _, parts, values in decode:
        assert all(map(torch.equal, parts, values))


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (grouped, {"dtype": "nvfp4"}, r"a quantized cache \(nvfp4\)"),
        (grouped, {"dtype": "fp8_per_token_head"}, r"a quantized cache \(fp8_per_token_head\)"),
        (latent, {"dtype": "nvfp4_ds_mla"}, r"a quantized cache \(nvfp4_ds_mla\)"),
        (grouped, {"num_head_slots": 4, "state_content_bytes": 128}, r"blocks of \(4, 32, 64\)"),
        (latent, {"head_size": 128}, r"blocks of \(1, 32, 128\)"),
        (indexer, {"head_dim": 68}, r"an indexer's torch.uint8 blocks of \(1, 32, 68\)"),
        (indexer, {"subclass": True}, "the cache of a PooledKeys"),
        (lambda _: recurrent("KDA", 2, drafts=2, replay=True), {}, "--use-replayssm"),
    ],
)
def test_other_contents_are_refused_by_layer(monkeypatch, kind, changes, message):
    with pytest.raises(KvbatonError, match=f"first has a cache kind .*{message}"):
        discover(monkeypatch, *kind(monkeypatch, **changes))
