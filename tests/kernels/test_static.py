"""Int8 caches: rows quantized to the receiver's static scales, and rows that are int8 on both sides."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.kernels.cpu import CpuKernels
from kvbaton.kernels.reference import ReferenceKernels, quantize, read_rows, squared_error
from kvbaton.kernels.wire import FLOATS, Encoding, Scales
from tests.kernels.caches import KEYS, LAYOUTS, VALUES, Cache, frame, run, same_bits

both = pytest.mark.parametrize("kernels", [ReferenceKernels, CpuKernels], ids=lambda kind: kind.name)


def static(plane, start, stop, heads=(0, 1)):
    return run(plane, start, stop, Encoding.STATIC, heads=heads, dtype=torch.int8)


def stored(cache, plane, start, stop):
    return read_rows(cache.planes[plane], cache.blocks, 0, cache.storage.shape[1], start, stop)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    dtypes=st.tuples(st.sampled_from(FLOATS), st.sampled_from(FLOATS)),
    layouts=st.tuples(st.sampled_from(sorted(LAYOUTS)), st.sampled_from(sorted(LAYOUTS))),
    width=st.sampled_from([16, 48, 64]),
    ends=st.lists(st.integers(0, 300), min_size=2, max_size=2, unique=True).map(sorted),
    seed=st.integers(0, 99),
)
def test_the_tuned_kernels_send_and_count_what_the_definition_does(dtypes, layouts, width, ends, seed):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randn(2, 300, 3, width, generator=generator).to(dtypes[0])
    scales = Scales(tuple((torch.rand(2, 3, width, generator=generator) * 90 + 1).to(dtypes[1])))
    source = Cache.holding(rows, layout=layouts[0], block_size=32)
    runs, blank = frame(source, [static(plane, *ends, heads=(1, 3)) for plane in (KEYS, VALUES)])
    results = []
    for kind in (ReferenceKernels, CpuKernels):
        packer, wire = kind(source.planes), blank.clone()
        target = Cache.empty(300, 3, width, layout=layouts[1], dtype=torch.int8, block_size=64, seed=1)
        assert packer.pack(runs, source.blocks, wire, scales)
        kind(target.planes).unpack(runs, target.blocks, wire)
        results.append((wire, target.storage, torch.tensor(packer.clipped)))
    assert all(map(torch.equal, *results))
    for plane, inverse in enumerate(scales.inverses):
        expected = torch.full((300, 3, width), 99, dtype=torch.int8)
        expected[slice(*ends), 1:] = quantize(rows[plane], inverse)[slice(*ends), 1:]
        assert torch.equal(stored(target, plane, 0, 300), expected)


@both
@pytest.mark.parametrize(
    ("dtype", "value", "inverse", "steps", "clipped"),
    [
        (torch.float32, 2.5, 1, 2, 0),  # ties go to even
        (torch.float32, -3.5, 1, -4, 0),
        (torch.float32, -128.5, 1, -128, 0),
        (torch.float32, 127.5, 1, 127, 1),
        (torch.float32, -3e38, 1e6, -128, 1),
        (torch.float32, 1.0078125, 98.5, 99, 0),  # 99.27, which bfloat16 holds as 99.5
        (torch.bfloat16, 1.0078125, 98.5, 100, 0),
        (torch.float16, 60000.0, 2, 127, 1),  # the product is infinite, but the value is sound
    ],
)
def test_rounding_is_in_the_receivers_dtype(kernels, dtype, value, inverse, steps, clipped):
    cache = Cache.holding(torch.full((2, 37, 1, 36), value), block_size=64)
    runs, wire = frame(cache, [static(KEYS, 0, 37), static(VALUES, 0, 37)])
    packer = kernels(cache.planes)
    assert packer.pack(runs, cache.blocks, wire, Scales((torch.full((1, 36), inverse, dtype=dtype),) * 2))
    for one in runs:
        assert wire[one.offset :][: 37 * 36].view(torch.int8).unique().tolist() == [steps]
    assert packer.clipped == clipped * 2 * 37 * 36


@both
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_is_not_hidden_by_clipping(kernels, value):
    rows = torch.ones(2, 8, 1, 16, dtype=torch.bfloat16)
    rows[KEYS, 5, 0, 3] = value
    cache, scales = Cache.holding(rows), Scales((torch.ones(1, 16),) * 2)
    assert not kernels(cache.planes).pack(*_packing(cache, static(KEYS, 0, 8)), scales)
    assert kernels(cache.planes).pack(*_packing(cache, static(KEYS, 0, 5)), scales)


@both
@pytest.mark.parametrize(("dtype", "width"), [(torch.int8, 656), (torch.int8, 1), (torch.float16, 1)])
def test_a_plane_that_is_quantized_already_travels_bit_for_bit(kernels, dtype, width):
    rows = torch.randint(-128, 128, (2, 150, 1, width), generator=torch.Generator().manual_seed(0)).to(dtype)
    source = Cache.holding(rows)
    target = Cache.empty(150, 1, width, layout="swapped", dtype=dtype, block_size=32)
    runs, wire = frame(source, [run(plane, 0, 150, Encoding.RAW, dtype=dtype) for plane in (KEYS, VALUES)])
    assert kernels(source.planes).pack(runs, source.blocks, wire)
    kernels(target.planes).unpack(runs, target.blocks, wire)
    assert same_bits(torch.stack([stored(target, plane, 0, 150) for plane in (KEYS, VALUES)]), rows)


def test_the_error_that_the_probe_reports_includes_clipping():
    cache, scales = Cache.holding(torch.full((2, 4, 1, 16), 100.0)), Scales((torch.full((1, 16), 2.0),) * 2)
    packing = _packing(cache, static(KEYS, 0, 4))
    ReferenceKernels(cache.planes).pack(*packing, scales)
    assert squared_error(cache.planes, *packing, scales) == (64 * 36.5**2, 64 * 100.0**2)


def _packing(cache, one):
    runs, wire = frame(cache, [one])
    return runs, cache.blocks, wire
