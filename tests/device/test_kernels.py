"""A device's kernels against the reference, bit for bit, on the layouts of CUDA's and Ascend's engines."""

import pytest
import torch

from kvbaton.kernels.reference import ReferenceKernels
from kvbaton.kernels.wire import Encoding, Pages, Scales, run_bytes
from tests.device.caches import LAYOUTS, Twins, empty, holding, hybrid
from tests.kernels.caches import frame, run, same_bits
from tests.kernels.test_round_trip import Case

pytestmark = pytest.mark.device
F32, BF16, F16, INT8 = torch.float32, torch.bfloat16, torch.float16, torch.int8
RAW, C8, ZERO, STATIC = Encoding
TOKENS = 270
# As a prompt travels, but from the middle of a group and to the middle of another.
SPANS = {
    "c8": ((1, 4, RAW), (9, 262, C8), (262, 266, RAW), (266, TOKENS, ZERO)),
    "raw": ((120, 257, RAW), (257, TOKENS, ZERO)),
    "static": ((120, 257, STATIC), (257, TOKENS, ZERO)),
}


def slow(*values):
    """In Triton's interpreter, that is."""
    return pytest.param(*values, marks=pytest.mark.slow)


def awkward_rows(layers, heads, width, dtypes):
    cases = (Case((TOKENS, heads, width), *[()] * 3, dtypes, (), seed) for seed in range(layers))
    return torch.cat([case.rows() for case in cases])


def assert_matches(kernels, codec, layouts, dtypes, *, layers=1, heads=(1, 2), width=32, block_size=128):
    """`heads` is the first that is sent, and how many there are. Under static scales, the second of
    `dtypes` is theirs, and the target is int8."""
    generator = torch.Generator().manual_seed(0)
    shape, scales, wanted = (2 * layers, TOKENS, heads[1], width), None, dtypes[1]
    if dtypes[0] == INT8:
        rows = torch.randint(-128, 128, shape, generator=generator, dtype=INT8)
    else:
        rows = awkward_rows(layers, heads[1], width, dtypes)
    if codec == "static":
        inverses = torch.rand(shape[:1] + shape[2:], generator=generator) * 90 + 1
        scales, wanted = Scales(tuple(inverses.to(wanted))), INT8
    source = holding(layouts[0], rows)
    options = {"heads": heads, "extent": (4, 265), "dtype": wanted}
    runs, blank = frame(
        source, [run(at, *span, **options) for at in range(len(rows)) for span in SPANS[codec]]
    )
    results = []
    for kind in (ReferenceKernels, kernels):
        packer, wire = kind(source.planes), blank.clone()
        target = empty(layouts[1], wanted, layers, *shape[1:], block_size)
        assert packer.pack(runs, source.blocks, wire, scales)
        kind(target.planes).unpack(runs, target.blocks, wire)
        results.append((wire, target.storage, packer.clipped))
    (expected_wire, expected, clipped), (wire, stored, counted) = results
    assert torch.equal(wire, expected_wire)
    assert same_bits(stored, expected)
    assert counted == clipped
    assert bool(clipped) == (codec == "static")


@pytest.mark.parametrize(
    ("codec", "layouts", "dtypes", "options"),
    [
        ("c8", ("cuda-nhd", "cuda-cut-blocks"), (BF16, BF16), {"width": 64, "block_size": 32}),
        slow("c8", ("cuda-hnd", "cuda-nhd"), (F32, F16), {"width": 20, "heads": (0, 2), "block_size": 16}),
        ("raw", ("cuda-blocks-first", "cuda-hnd"), (F16, BF16), {"width": 20, "heads": (0, 2)}),
        slow("raw", ("cuda-blocks-first", "cuda-hnd"), (F32, BF16), {"width": 80, "block_size": 48}),
        slow("raw", ("nd", "nd-paged"), (INT8, INT8), {"width": 5}),
        ("static", ("nd-paged", "nz"), (BF16, BF16), {}),
        slow("static", ("hnd-paged", "nz-paged"), (F32, F16), {}),
    ],
    ids=str,
)
def test_a_frame_matches_the_reference(kernels, codec, layouts, dtypes, options):
    assert_matches(kernels, codec, layouts, dtypes, **options)


@pytest.mark.slow
@pytest.mark.parametrize("heads", [(0, 2), (1, 2), (0, 1)], ids=["both", "second", "only"])
@pytest.mark.parametrize("codec", SPANS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_matches_the_reference(kernels, layout, codec, heads):
    """Three layers, since an NPU moves planes two at a time."""
    assert_matches(kernels, codec, (layout, layout), (BF16, BF16), layers=3, heads=heads, width=64)


@pytest.mark.slow
@pytest.mark.parametrize("codec", SPANS)
@pytest.mark.parametrize("receiver", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize("sender", [F32, BF16, F16], ids=str)
def test_every_pair_of_dtypes_matches_the_reference(kernels, sender, receiver, codec):
    assert_matches(kernels, codec, ("nd", "cuda-nhd"), (sender, receiver), layers=2, heads=(0, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("codec", "dtype", "width"), [("c8", BF16, 512), ("static", BF16, 512), ("raw", INT8, 656)]
)
def test_the_wide_planes_of_mla_match_the_reference(kernels, codec, dtype, width):
    layouts = ("nd", "nd" if dtype == INT8 else "nz")
    assert_matches(kernels, codec, layouts, (dtype, dtype), layers=2, heads=(0, 1), width=width)


@pytest.mark.parametrize(
    ("orders", "heads", "width"),
    [
        (("SD", "DS"), 2, 16),
        slow(("DS", "SD"), 2, 16),
        slow(("SD", "SD"), 4, 128),
        slow(("SD", "SD"), 1, 256),
    ],
    ids=str,
)
def test_the_planes_of_a_hybrid_match_the_reference(kernels, orders, heads, width):
    """Into a cache with other blocks and a state in 16 bits, of which only the last head is sent."""
    source = hybrid(orders[0], F32, heads, width, cuts=2)
    generator, results = torch.Generator().manual_seed(0), []
    for at, pages in enumerate(source.planes):
        for block in source.blocks[:2] if at < 2 else source.blocks[2:]:
            pages.view[block].normal_(generator=generator)
    for kind in (ReferenceKernels, kernels):
        target, runs = hybrid(orders[1], BF16, heads, width, cuts=3), []
        for at, pages in enumerate(target.planes):
            is_state = at >= 2
            span = (0, pages.block_size, RAW) if is_state else (5, 60, C8)
            runs.append(run(at, *span, heads=(heads - 1, heads), dtype=pages.view.dtype))
            runs += [run(at, *span[:2], ZERO, heads=(0, heads - 1))] * is_state
        runs, wire = frame(source, runs)
        for some, table in ((runs[:2], slice(2)), (runs[2:], slice(2, 3))):  # each group has its own blocks
            assert kind(source.planes).pack(some, source.blocks[table], wire)
            kind(target.planes).unpack(some, target.blocks[table], wire)
        results.append((wire, target.storage))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("encoding", [RAW, C8], ids=lambda encoding: encoding.name)
def test_a_value_that_the_receiver_cannot_hold_fails_the_pack(kernels, encoding):
    for value, fits in ((65519.0, True), (-65520.0, False), (torch.nan, False)):
        rows = torch.ones(2, 20, 1, 16)
        rows[0, 7, 0, 3] = value
        cache = holding("cuda-nhd", rows)
        runs, wire = frame(cache, [run(0, 0, 20, encoding, dtype=F16)])
        assert kernels(cache.planes).pack(runs, cache.blocks, wire) == fits


def test_a_wire_that_the_kernels_cannot_reach_is_copied(subject):
    """One in host memory, as under TCP, and at an odd address."""
    kind, device = subject
    source = holding("nd", awkward_rows(1, 1, 32, (BF16, BF16)))
    runs, expected_wire = frame(source, [run(plane, 4, 100, dtype=BF16) for plane in (0, 1)])
    wire = torch.cat([expected_wire[:1], expected_wire])[1:]
    expected, target = (empty("nd", BF16, 1, TOKENS, 1, 32) for _ in range(2))
    ReferenceKernels(source.planes).pack(runs, source.blocks, expected_wire)
    ReferenceKernels(expected.planes).unpack(runs, expected.blocks, expected_wire)

    twins = Twins(device)
    packer, unpacker = (kind([Pages(twins.of(p.view), p.lines) for p in c.planes]) for c in (source, target))
    packer.fence().synchronize()
    assert packer.pack(runs, source.blocks, wire)
    unpacker.unpack(runs, target.blocks, wire)
    twins.download()
    for one in runs:
        sent = slice(one.offset, one.offset + run_bytes(one, source.planes[one.plane].lines, 32))
        assert torch.equal(wire[sent], expected_wire[sent])
    assert same_bits(target.storage, expected.storage)
