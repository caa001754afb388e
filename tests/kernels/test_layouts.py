"""The kernels against caches that were laid out by something other than our own description."""

import numpy as np
import pytest
import torch

from kvbaton.kernels.cpu import CpuKernels
from kvbaton.kernels.cpu.planes import STRIDED, PlaneTable
from kvbaton.kernels.reference import ReferenceKernels
from kvbaton.kernels.wire import FLOATS, Encoding, Lines, Pages
from tests.kernels.caches import KEYS, VALUES, Cache, frame, run, same_bits

TOKENS, HEADS = 300, 2


def write_with_vllm(cache, rows, isa, block_size):
    from vllm import _custom_ops

    tokens = torch.arange(TOKENS)
    slots = torch.from_numpy(cache.blocks)[tokens // block_size] * block_size + tokens % block_size
    keys, values = cache.storage.view(-1, HEADS, 2 * block_size, rows.shape[3]).chunk(2, dim=2)
    _custom_ops.cpu_attn_reshape_and_cache(rows[KEYS], rows[VALUES], keys, values, slots, isa)


def write_amx_by_offsets(cache, rows, isa, block_size):
    """K is [block_size / 16][width / 2][16][2], and V is [width / 16][block_size / 2][16][2]."""
    width = rows.shape[3]
    channel = torch.arange(width)
    for token in range(TOKENS):
        block, row = cache.blocks[token // block_size], token % block_size
        key = row // 16 * 16 * width + channel // 2 * 32 + row % 16 * 2 + channel % 2
        value = channel // 16 * 16 * block_size + row // 2 * 32 + channel % 16 * 2 + row % 2
        cache.storage[block, :, KEYS][:, key] = rows[KEYS, token]
        cache.storage[block, :, VALUES][:, value] = rows[VALUES, token]


def packed(kernels, cache, encoding):
    options = {"heads": (0, HEADS), "dtype": cache.storage.dtype}
    runs, wire = frame(cache, [run(plane, 0, TOKENS, encoding, **options) for plane in (KEYS, VALUES)])
    assert kernels(cache.planes).pack(runs, cache.blocks, wire)
    return runs, wire


def random_rows(width, dtype):
    return torch.randn(2, TOKENS, HEADS, width, generator=torch.Generator().manual_seed(0)).to(dtype)


@pytest.mark.parametrize(
    ("write", "isa", "dtype", "block_size", "width"),
    [
        *((write_with_vllm, "vec", dtype, 128, 64) for dtype in FLOATS),
        *((write_with_vllm, "vec16", dtype, 16, 80) for dtype in FLOATS),
        (write_with_vllm, "vec", torch.bfloat16, 96, 128),
        (write_amx_by_offsets, "amx", torch.bfloat16, 128, 64),
        (write_amx_by_offsets, "amx", torch.bfloat16, 32, 96),
        pytest.param(write_with_vllm, "amx", torch.bfloat16, 128, 64, marks=pytest.mark.avx512_bf16),
    ],
)
def test_kernels_read_and_write_the_layout_that_the_engine_does(write, isa, dtype, block_size, width):
    rows = random_rows(width, dtype)
    theirs, ours = (
        Cache.empty(*rows.shape[1:], layout=isa, dtype=dtype, block_size=block_size) for _ in range(2)
    )
    write(theirs, rows, isa, block_size)
    for encoding in (Encoding.C8, Encoding.RAW):
        runs, wire = packed(ReferenceKernels, Cache.holding(rows), encoding)
        assert torch.equal(packed(CpuKernels, theirs, encoding)[1], wire)
    CpuKernels(ours.planes).unpack(runs, ours.blocks, wire)
    assert same_bits(ours.storage, theirs.storage)


@pytest.mark.parametrize("isa", ["vec", "vec16", "amx"])
def test_the_engines_layouts_do_not_fall_back_to_one_value_at_a_time(isa):
    for block_size, width in ((16, 80), (32, 32), (128, 64), (256, 256)):
        cache = Cache.empty(1, HEADS, width, layout=isa, dtype=torch.bfloat16, block_size=block_size)
        assert STRIDED not in PlaneTable(cache.planes).records["order"]


@pytest.mark.parametrize("encoding", [Encoding.RAW, Encoding.C8])
def test_heads_may_interleave_and_nothing_need_be_aligned(encoding):
    """[K or V, block, token, head, channel], as accelerators' backends keep it, at an odd address."""

    def token_major():
        storage = torch.full((2 * 4 * 128 * HEADS * 64 + 1,), float("nan"), dtype=torch.bfloat16)[1:]
        views = storage.view(2, 4, 1, 128, HEADS, 1, 64).permute(0, 1, 4, 2, 3, 5, 6)
        return Cache(storage, [Pages(views[lines], lines) for lines in Lines], np.array([3, 0, 2]))

    source, expected, target = token_major(), token_major(), token_major()
    for plane, values in enumerate(random_rows(64, torch.bfloat16)):
        source.write(plane, 0, values)
    runs, wire = packed(ReferenceKernels, source, encoding)
    assert torch.equal(packed(CpuKernels, source, encoding)[1], wire)
    ReferenceKernels(expected.planes).unpack(runs, expected.blocks, wire)
    CpuKernels(target.planes).unpack(runs, target.blocks, torch.cat([wire[:1], wire])[1:])
    assert same_bits(target.storage, expected.storage)


def test_one_frame_may_span_planes_of_different_dtypes_widths_and_layouts():
    def planes(make):
        kinds = (("amx", torch.bfloat16, 32), ("vec", torch.float32, 256), ("odd", torch.float16, 20))
        caches = [make(random_rows(width, dtype), layout) for layout, dtype, width in kinds]
        return caches, Cache(None, [pages for cache in caches for pages in cache.planes], caches[0].blocks)

    _, source = planes(lambda rows, layout: Cache.holding(rows, layout=layout))
    spans = ((0, 4, Encoding.RAW), (4, 290, Encoding.C8), (290, TOKENS, Encoding.ZERO))
    runs = [
        run(at, *span, dtype=pages.view.dtype) for at, pages in enumerate(source.planes) for span in spans
    ]
    results = []
    for kernels in (ReferenceKernels, CpuKernels):
        placed, wire = frame(source, runs)
        caches, target = planes(
            lambda rows, layout: Cache.empty(*rows.shape[1:], layout=layout, dtype=rows.dtype)
        )
        assert kernels(source.planes).pack(placed, source.blocks, wire)
        kernels(target.planes).unpack(placed, target.blocks, wire)
        results.append([wire, *(cache.storage for cache in caches)])
    assert all(map(same_bits, *results))
