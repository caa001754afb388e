"""Properties of pack and unpack over random caches, layouts and runs."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.kernels.cpu import CpuKernels
from kvbaton.kernels.reference import ReferenceKernels, read_rows, squared_error
from kvbaton.kernels.wire import FLOATS, GROUP, MIN_SCALE, Encoding
from tests.kernels.caches import KEYS, LAYOUTS, VALUES, Cache, frame, run, same_bits


def quick(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


@dataclass
class Case:
    """Tokens [start, stop) of some heads go from one cache to another. Scales cover `extent`."""

    shape: tuple[int, int, int]
    heads: tuple[int, int]
    span: tuple[int, int]
    extent: tuple[int, int]
    dtypes: tuple[torch.dtype, torch.dtype]
    sides: tuple[dict, dict]
    seed: int

    def rows(self):
        """Ordinary values, among which some channels and some tokens are awkward."""
        generator = torch.Generator().manual_seed(self.seed)
        rows = torch.randn(2, *self.shape, generator=generator, dtype=torch.float64)
        largest = min(torch.finfo(dtype).max for dtype in self.dtypes)
        largest = min(largest, 65280) if torch.float16 in self.dtypes else largest
        tiny = torch.finfo(self.dtypes[0]).tiny
        # One huge line sends its whole tile down a slower path, so most cases have none.
        huge = largest / 2 if self.seed % 4 == 3 else 100
        for plane, axis in ((KEYS, 2), (VALUES, 0)):
            lines = rows[plane].movedim(axis, 0)
            kinds = torch.randint(16, (len(lines),), generator=generator)
            lines[kinds == 0] *= 0  # of both signs
            lines[kinds == 1] = -3.25
            lines[kinds == 2] *= tiny / 16
            lines[kinds == 3] *= huge
            lines[kinds == 4] += 1000
            lines[kinds == 5] **= 3
            lines[kinds == 6] = -lines[kinds == 6].abs()
        return rows.clamp(-largest, largest).to(self.dtypes[0])

    def source(self):
        return Cache.holding(self.rows(), **self.sides[0])

    def target(self):
        return Cache.empty(*self.shape, dtype=self.dtypes[1], **self.sides[1])

    def runs(self, encoding, span=None, heads=None):
        options = {"heads": heads or self.heads, "extent": self.extent, "dtype": self.dtypes[1]}
        return [run(plane, *(span or self.span), encoding, **options) for plane in (KEYS, VALUES)]

    def sent(self, cache, plane):
        return read_rows(
            cache.planes[plane], cache.blocks, self.heads[0], len(range(*self.heads)), *self.span
        )


@st.composite
def cases(draw):
    width = draw(st.sampled_from([64, 128, 32, 80, 96, 256, 4, 20]))
    layouts = ["vec", "amx", *LAYOUTS] if width % 16 == 0 else ["vec", "swapped", "odd"]
    sides = st.fixed_dictionaries(
        {
            "layout": st.sampled_from(layouts),
            "block_size": st.sampled_from([128, 128, 16, 32, 64, 96, 256]),
            "seed": st.integers(0, 9),
        }
    )
    positions = st.integers(0, 400) | st.sampled_from([0, 4, 127, 128, 129, 256, 384])
    first, start, stop, last = sorted(draw(st.tuples(*[positions] * 4)))
    head = draw(st.integers(0, 2))
    return Case(
        shape=(last + 1, 3, width),
        heads=(head, draw(st.integers(head + 1, 3))),
        span=(start, stop + 1),
        extent=(first, last + 1),
        dtypes=draw(st.tuples(st.sampled_from(FLOATS), st.sampled_from(FLOATS))),
        sides=(draw(sides), draw(sides)),
        seed=draw(st.integers(0, 999)),
    )


def hand_over(kernels, case, runs):
    source, target = case.source(), case.target()
    runs, wire = frame(source, runs)
    assert kernels(source.planes).pack(runs, source.blocks, wire)
    kernels(target.planes).unpack(runs, target.blocks, wire)
    return source, target, runs, wire


def assert_matches_the_reference(case, encoding):
    _, expected, _, expected_wire = hand_over(ReferenceKernels, case, case.runs(encoding))
    _, target, _, wire = hand_over(CpuKernels, case, case.runs(encoding))
    assert torch.equal(wire, expected_wire)
    assert same_bits(target.storage, expected.storage)


@quick(250)
@given(cases(), st.sampled_from([Encoding.C8, Encoding.RAW, Encoding.C8, Encoding.ZERO]))
def test_tuned_kernels_match_the_reference_bit_for_bit(case, encoding):
    assert_matches_the_reference(case, encoding)


@pytest.mark.parametrize("encoding", [Encoding.RAW, Encoding.C8], ids=lambda encoding: encoding.name)
@pytest.mark.parametrize("width", [32, 64, 80, 96, 128, 256])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", ["vec", "amx"])
def test_whole_blocks_match_the_reference_bit_for_bit(layout, dtype, width, encoding):
    """Random spans seldom align, and the fastest loops take only those that do."""
    side = {"layout": layout, "block_size": 128}
    case = Case((288, 2, width), (0, 2), (16, 272), (0, 288), (dtype, dtype), (side, side), seed=0)
    assert_matches_the_reference(case, encoding)


@quick(60)
@given(cases())
def test_raw_rows_arrive_rounded_to_the_receivers_dtype_and_otherwise_exact(case):
    source, target, _, _ = hand_over(CpuKernels, case, case.runs(Encoding.RAW))
    for plane in (KEYS, VALUES):
        assert same_bits(case.sent(target, plane), case.sent(source, plane).to(case.dtypes[1]))


@quick(120)
@given(cases())
def test_c8_error_is_within_half_a_step_plus_rounding(case):
    source, target, _, _ = hand_over(CpuKernels, case, case.runs(Encoding.C8))
    rows = case.rows().double()[:, :, slice(*case.heads)]
    reach, peak = torch.zeros_like(rows), torch.zeros_like(rows)
    reach[VALUES] = peak[VALUES] = rows[VALUES].abs().amax(2, keepdim=True)
    for first in range(case.span[0] // GROUP * GROUP, case.span[1], GROUP):
        group = slice(max(first, case.extent[0]), min(first + GROUP, case.extent[1]))
        reach[KEYS, group] = (rows[KEYS, group].amax(0) - rows[KEYS, group].amin(0)) / 2
        peak[KEYS, group] = rows[KEYS, group].abs().amax(0)
    bound = ((reach / 127).clamp(min=MIN_SCALE) / 2 + peak * 2**-21)[:, slice(*case.span)]
    receiver = torch.finfo(case.dtypes[1])
    for plane in (KEYS, VALUES):
        got = case.sent(target, plane).double()
        rounding = got.abs().clamp(min=receiver.tiny) * receiver.eps / 2
        assert got.isfinite().all()
        assert ((got - case.sent(source, plane)).abs() <= bound[plane] + rounding).all()


@quick(90)
@given(cases(), st.sampled_from([Encoding.RAW, Encoding.C8, Encoding.ZERO]))
def test_unpack_fills_its_rows_and_touches_no_other(case, encoding):
    _, target, _, _ = hand_over(CpuKernels, case, case.runs(encoding))
    written = torch.stack([case.sent(target, plane) for plane in (KEYS, VALUES)])
    assert written.isfinite().all()
    assert int((~target.storage.isnan()).sum()) == written.numel()
    assert encoding != Encoding.ZERO or not written.any()


@quick(60)
@given(cases(), st.data())
def test_the_bytes_do_not_depend_on_the_batch_or_on_how_far_the_prompt_has_got(case, data):
    """A batch decides which blocks a request gets, what lies around its rows, and what shares their frame."""
    runs = case.runs(Encoding.C8)
    alone = hand_over(CpuKernels, case, runs)[3]

    crowded = Cache.empty(case.shape[0] + 300, *case.shape[1:], dtype=case.dtypes[0], **case.sides[1])
    crowded.storage.normal_(std=1000, generator=torch.Generator().manual_seed(case.seed))
    for plane, rows in enumerate(case.rows()):
        crowded.write(plane, 0, rows)
    others = case.runs(data.draw(st.sampled_from([Encoding.RAW, Encoding.C8])), heads=(0, 3))
    placed, wire = frame(crowded, [*others, *runs])
    assert CpuKernels(crowded.planes).pack(placed, crowded.blocks, wire)
    assert torch.equal(wire[placed[len(others)].offset :], alone[64:])


@quick(60)
@given(cases(), st.data())
def test_values_do_not_depend_on_how_tokens_and_heads_are_split(case, data):
    token, head = data.draw(st.integers(*case.span)), data.draw(st.integers(*case.heads))
    parts = [
        part
        for span in ((case.span[0], token), (token, case.span[1]))
        for heads in ((case.heads[0], head), (head, case.heads[1]))
        for part in case.runs(Encoding.C8, span, heads)
    ]
    whole = hand_over(CpuKernels, case, case.runs(Encoding.C8))[1]
    assert same_bits(hand_over(CpuKernels, case, parts)[1].storage, whole.storage)


@quick(30)
@given(cases(), st.sampled_from([Encoding.RAW, Encoding.C8]))
def test_squared_error_is_what_the_receiver_sees(case, encoding):
    source, target, runs, wire = hand_over(CpuKernels, case, case.runs(encoding))
    sent, got = (
        torch.stack([case.sent(side, at).double() for at in (KEYS, VALUES)]) for side in (source, target)
    )
    expected = (float((got - sent).square().sum()), float(sent.square().sum()))
    assert squared_error(source.planes, runs, source.blocks, wire) == pytest.approx(expected, rel=1e-9, abs=0)
