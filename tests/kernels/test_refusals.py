"""A run or a tensor that would take a kernel outside its memory is refused before anything is written."""

import numpy as np
import pytest
import torch

from kvbaton.kernels.cpu import CpuKernels
from kvbaton.kernels.reference import ReferenceKernels
from kvbaton.kernels.wire import INT8, Encoding, Lines, Pages, Scales, run_bytes
from tests.kernels.caches import FILL, KEYS, VALUES, Cache, frame, run, same_bits

pytestmark = pytest.mark.parametrize("kernels", [ReferenceKernels, CpuKernels], ids=lambda kind: kind.name)
HUGE = 2**63 - 1


@pytest.fixture
def cache():
    return Cache.holding(torch.ones(2, 160, 2, 32), block_size=32)


def assert_refused(kernels, cache, operation, runs, wire, reason):
    before = cache.storage.clone()
    with pytest.raises(ValueError, match=reason):
        getattr(kernels(cache.planes), operation)(runs, cache.blocks, wire)
    assert same_bits(cache.storage, before)
    assert (wire == FILL).all()


@pytest.mark.parametrize("operation", ["pack", "unpack"])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"plane": 2}, "plane does not exist"),
        ({"plane": -1}, "plane does not exist"),
        ({"encoding": 4}, "unknown"),
        ({"dtype": 4}, "unknown"),
        ({"dtype": INT8}, "cannot turn"),
        ({"encoding": Encoding.STATIC, "stop": 4}, "cannot turn"),
        ({"encoding": Encoding.STATIC, "dtype": INT8}, "no static scales|not in this cache's dtype"),
        ({"dtype": -1}, "unknown"),
        ({"head": -1}, "heads"),
        ({"head": 2}, "heads"),
        ({"heads": 3}, "heads"),
        ({"head": HUGE, "heads": HUGE}, "heads"),
        ({"start": -1, "extent_start": -1}, "block table"),
        ({"start": -HUGE, "extent_start": -HUGE}, "block table"),
        ({"stop": 161, "extent_stop": 161}, "block table"),
        ({"stop": HUGE, "extent_stop": HUGE}, "block table"),
        ({"offset": -64}, "outside the wire"),
        ({"offset": HUGE}, "outside the wire"),
        ({"offset": 2**70}, "refused"),
    ],
    ids=str,
)
def test_a_run_out_of_range_is_refused(kernels, cache, operation, change, reason):
    (good, bad), wire = frame(cache, [run(VALUES, 0, 160), run(KEYS, 0, 160)])
    assert_refused(kernels, cache, operation, [good, bad._replace(**change)], wire, reason)


@pytest.mark.parametrize("operation", ["pack", "unpack"])
@pytest.mark.parametrize("block", [-1, 7])
def test_a_block_outside_the_cache_is_refused(kernels, cache, operation, block):
    cache.blocks[4] = block
    assert_refused(kernels, cache, operation, *frame(cache, [run(VALUES, 0, 129)]), "outside the cache")


def test_clearing_rows_outside_the_block_table_is_refused(kernels, cache):
    assert_refused(
        kernels, cache, "unpack", *frame(cache, [run(KEYS, 150, 161, Encoding.ZERO)]), "block table"
    )


@pytest.mark.parametrize("encoding", [Encoding.RAW, Encoding.C8])
@pytest.mark.parametrize("plane", [KEYS, VALUES])
def test_a_run_may_end_at_the_wires_last_byte_and_no_later(kernels, cache, plane, encoding):
    runs, wire = frame(cache, [run(plane, 100, 131, encoding, heads=(0, 2))])
    end = runs[0].offset + run_bytes(runs[0], Lines(plane), 32)
    assert_refused(kernels, cache, "pack", runs, wire[: end - 1], "outside the wire")
    assert kernels(cache.planes).pack(runs, cache.blocks, wire[:end])
    assert (wire[end:] == FILL).all()


def test_the_sender_needs_the_blocks_that_its_scales_cover_and_the_receiver_does_not(kernels, cache):
    runs, wire = frame(cache, [run(KEYS, 32, 40, extent=(0, 1000))])
    whole = cache.blocks
    for cache.blocks, reason in (
        (whole[:3], "block table"),
        (np.array([-1, *whole[1:]]), "outside the cache"),
    ):
        assert_refused(kernels, cache, "pack", runs, wire, reason)
    assert kernels(cache.planes).pack(runs, whole[:4], wire)
    kernels(cache.planes).unpack(runs, np.array([-1, whole[1]]), wire)


@pytest.mark.parametrize("extent", [(11, 50), (10, 49)])
def test_keys_outside_their_scales_extent_are_refused(kernels, cache, extent):
    assert_refused(kernels, cache, "pack", *frame(cache, [run(KEYS, 10, 50, extent=extent)]), "extent")


def test_raw_values_in_another_dtype_are_refused(kernels, cache):
    runs, wire = frame(cache, [run(KEYS, 0, 4, Encoding.RAW, dtype=torch.bfloat16)])
    assert_refused(kernels, cache, "unpack", runs, wire, "dtype")


def test_a_wire_with_gaps_is_refused(kernels, cache):
    runs, wire = frame(cache, [run(KEYS, 0, 4)])
    assert_refused(kernels, cache, "pack", runs, wire.repeat(2)[::2], "contiguous")


def test_a_plane_that_the_wire_cannot_carry_is_refused(kernels):
    with pytest.raises(ValueError, match="cannot pack"):
        kernels([Pages(torch.zeros(1, 1, 1, 16, 1, 64, dtype=torch.float8_e4m3fn), Lines.TOKEN)])


def test_c8_is_refused_where_its_scales_would_not_be_aligned(kernels):
    cache = Cache.holding(torch.ones(2, 32, 1, 6), block_size=32)
    assert_refused(kernels, cache, "pack", *frame(cache, [run(KEYS, 0, 32)]), "multiple of 4")


@pytest.mark.parametrize(
    "inverses", [(torch.ones(2, 32),), (torch.ones(1, 32), None), (torch.ones(2, 32, dtype=torch.int8), None)]
)
def test_scales_of_another_shape_are_refused(kernels, cache, inverses):
    runs, wire = frame(cache, [run(KEYS, 0, 4, Encoding.STATIC, dtype=torch.int8)])
    with pytest.raises(ValueError, match="refused scales"):
        kernels(cache.planes).pack(runs, cache.blocks, wire, Scales(inverses))
