"""The wire format by example, and the values at the edges of each dtype."""

import struct

import pytest
import torch

from kvbaton.kernels.cpu import CpuKernels
from kvbaton.kernels.reference import ReferenceKernels, read_rows
from kvbaton.kernels.wire import FLOATS, Encoding
from tests.kernels.caches import KEYS, VALUES, Cache, frame, run

pytestmark = pytest.mark.parametrize("kernels", [ReferenceKernels, CpuKernels], ids=lambda kind: kind.name)
SENT = [Encoding.RAW, Encoding.C8]


def packed(kernels, cache, one):
    runs, wire = frame(cache, [one])
    return (
        wire[runs[0].offset :].numpy().tobytes()
        if kernels(cache.planes).pack(runs, cache.blocks, wire)
        else None
    )


def round_trip(kernels, rows, dtype, layout="vec"):
    source = Cache.holding(rows, layout=layout)
    target = Cache.empty(*rows.shape[1:], dtype=dtype, layout=layout)
    tokens = rows.shape[1]
    runs, wire = frame(source, [run(plane, 0, tokens, dtype=dtype) for plane in (KEYS, VALUES)])
    assert kernels(source.planes).pack(runs, source.blocks, wire)
    kernels(target.planes).unpack(runs, target.blocks, wire)
    return torch.stack([read_rows(pages, target.blocks, 0, 1, 0, tokens) for pages in target.planes])


def test_a_key_tile_is_scales_then_offsets_then_channels(kernels):
    tokens = torch.tensor([[-127.0, 0, 746, -254], [2.5, 254, 1254, 254], [127, 128.5, 1003, -3]])
    cache = Cache.holding(tokens[None, :, None].expand(2, -1, -1, -1))
    steps = [-127, 2, 127, -127, 127, 2, -127, 127, 2, -127, 127, -2]
    expected = struct.pack("<4f4f12b", 1, 1, 2, 2, 0, 127, 1000, 0, *steps)
    assert packed(kernels, cache, run(KEYS, 0, 3)).startswith(expected)


def test_a_value_tile_is_scales_then_tokens_with_ties_to_even(kernels):
    tokens = torch.tensor([[127, 0.5, 1.5, -2.5], [-508, 4, 6, 10]])
    cache = Cache.holding(tokens[None, :, None].expand(2, -1, -1, -1))
    expected = struct.pack("<2f8b", 1, 4, 127, 0, 2, -2, -127, 1, 2, 2)
    assert packed(kernels, cache, run(VALUES, 0, 2)).startswith(expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("constant", [0, -3.25, 1000])
def test_constant_lines_come_back(kernels, dtype, constant):
    rows = torch.full((2, 128, 1, 64), constant, dtype=dtype)
    got = round_trip(kernels, rows, dtype)
    assert torch.equal(got[KEYS], rows[KEYS])
    torch.testing.assert_close(got[VALUES], rows[VALUES], rtol=2**-23, atol=0)


@pytest.mark.parametrize("layout", ["vec", "amx"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_largest_values_come_back_finite(kernels, dtype, layout):
    largest = torch.finfo(dtype).max
    rows = (torch.rand(2, 128, 1, 64, generator=torch.Generator().manual_seed(0)) * 2 - 1) * largest
    rows[:, ::5, :, ::3], rows[:, 1::5, :, ::6] = largest, -largest
    rows = rows.to(dtype)
    error = round_trip(kernels, rows, dtype, layout).double() - rows.double()
    assert error.abs().max() <= largest * (1 / 254 + torch.finfo(dtype).eps)


@pytest.mark.parametrize("encoding", SENT, ids=lambda encoding: encoding.name)
@pytest.mark.parametrize("layout", ["vec", "amx", "odd"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_one_value_that_is_not_finite_fails_the_pack(kernels, dtype, layout, encoding):
    for bad in (float("nan"), -float("nan"), float("inf"), -float("inf")):
        for token, channel in ((4, 0), (127, 63), (133, 17), (255, 32), (258, 63)):
            rows = torch.ones(2, 259, 1, 64, dtype=dtype)
            rows[:, token, 0, channel] = bad
            cache = Cache.holding(rows, layout=layout)
            for plane in (KEYS, VALUES):
                assert packed(kernels, cache, run(plane, 4, 259, encoding, dtype=dtype)) is None


def test_unsent_rows_count_only_where_a_scale_covers_them(kernels):
    rows = torch.ones(2, 300, 1, 64)
    rows[:, 100] = float("nan")
    cache = Cache.holding(rows)
    assert packed(kernels, cache, run(KEYS, 10, 50, extent=(0, 101))) is None
    assert packed(kernels, cache, run(KEYS, 10, 50, extent=(0, 100)))
    assert packed(kernels, cache, run(KEYS, 110, 200, extent=(101, 300)))
    assert packed(kernels, cache, run(KEYS, 128, 200, extent=(0, 300)))
    assert packed(kernels, cache, run(KEYS, 10, 50, Encoding.RAW, extent=(0, 300)))
    assert packed(kernels, cache, run(VALUES, 10, 50, extent=(0, 300)))


@pytest.mark.parametrize("encoding", SENT, ids=lambda encoding: encoding.name)
@pytest.mark.parametrize("plane", [KEYS, VALUES])
@pytest.mark.parametrize(
    ("sender", "receiver", "fits", "overflows"),
    [
        (torch.float32, torch.float16, 65520 - 2**-8, 65520),
        (torch.bfloat16, torch.float16, 65280, 65536),
        (torch.float32, torch.bfloat16, float.fromhex("0x1.fefffep127"), float.fromhex("0x1.ffp127")),
    ],
)
def test_a_value_too_large_for_the_receiver_fails_the_pack(
    kernels, sender, receiver, fits, overflows, plane, encoding
):
    for value, passes in ((fits, True), (-fits, True), (overflows, False), (-overflows, False)):
        rows = torch.ones(2, 128, 1, 64, dtype=sender)
        rows[plane, 77, 0, 5] = value
        assert (
            bool(packed(kernels, Cache.holding(rows), run(plane, 0, 128, encoding, dtype=receiver))) == passes
        )


def test_a_value_that_just_fits_the_receiver_is_not_rounded_past_it(kernels):
    rows = torch.rand(2, 128, 1, 64, generator=torch.Generator().manual_seed(0)) * -65519
    rows[:, ::2, :, ::2] = 65520 - 2**-8
    assert round_trip(kernels, rows, torch.float16).isfinite().all()
