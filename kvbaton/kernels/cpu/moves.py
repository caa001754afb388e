"""Vector loops that move values, unchanged, between a patch of one block and plain lines.

Value `at` of line `line` lies at `head + line_offsets[line] + value_offsets[at]` in the cache, and at
`plain + line * pitch + at * itemsize` outside it. The same offset from `ahead` is prefetched.
"""

from collections.abc import Callable

from kvbaton.kernels.cpu.floats import formats
from kvbaton.kernels.cpu.planes import CONTIGUOUS, PAIR_LANES, PAIRED
from kvbaton.kernels.cpu.simd import I16, I64, Code, Value, Variable, routine

_INTERLEAVE = [lane + half for lane in range(PAIR_LANES) for half in (0, PAIR_LANES)]


def _mover(name: str, gathering: bool) -> Callable[..., int]:
    def move(
        code: Code,
        dtype: Value,
        order: Value,
        head: Value,
        line_offsets: Value,
        value_offsets: Value,
        plain: Value,
        pitch: Value,
        count: Value,
        length: Value,
        ahead: Value,
    ) -> None:
        for form in formats(code, dtype):
            for paired in code.tiers(order, (PAIRED, 0) if form.size == 2 else (0,)):
                if paired:
                    peak = Variable(code.constant(0, I16, 2 * PAIR_LANES))
                    for line in code.range(count, 2):
                        pair = head + (line_offsets + line * 8).load(I64)
                        for at in code.range(length, PAIR_LANES):
                            (ahead + line * pitch + at * 4).prefetch(4 * PAIR_LANES)
                            cached = pair + (value_offsets + at * 8).load(I64)
                            even = plain + line * pitch + at * 2
                            if gathering:
                                bits = cached.load(I16, 2 * PAIR_LANES)
                                peak.set(peak.get().max(form.magnitude(bits)))
                                even.store(bits.shuffle(range(0, 2 * PAIR_LANES, 2)))
                                (even + pitch).store(bits.shuffle(range(1, 2 * PAIR_LANES, 2)))
                            else:
                                odd = (even + pitch).load(I16, PAIR_LANES)
                                cached.store(even.load(I16, PAIR_LANES).shuffle(_INTERLEAVE, odd))
                    code.result.set(form.peak(peak.get()))
                    continue
                adjacent = (length * order.min(CONTIGUOUS)).max(1)
                for lanes in code.tiers(adjacent, (64 // form.size, 16 // form.size, 1)):
                    peak = Variable(code.constant(0, form.bits, lanes))
                    for line in code.range(count):
                        row = head + (line_offsets + line * 8).load(I64)
                        for at in code.sweep(length, lanes):
                            offset = line * pitch + at * form.size
                            (ahead + offset).prefetch(lanes * form.size)
                            cached = row + (value_offsets + at * 8).load(I64)
                            if gathering:
                                bits = cached.load(form.bits, lanes)
                                peak.set(peak.get().max(form.magnitude(bits)))
                                (plain + offset).store(bits)
                            else:
                                cached.store((plain + offset).load(form.bits, lanes))
                    code.result.set(form.peak(peak.get()))

    move.__name__ = name
    return routine(move)


gather = _mover("gather", gathering=True)
scatter = _mover("scatter", gathering=False)


@routine
def convert(
    code: Code, source_dtype: Value, source: Value, dtype: Value, target: Value, length: Value
) -> None:
    """Round `length` values, a multiple of 4, to another dtype."""
    for old in formats(code, source_dtype):
        for new in formats(code, dtype):
            for lanes in code.tiers(length, (16, 4)):
                for at in code.sweep(length, lanes):
                    values = old.widen((source + at * old.size).load(old.bits, lanes))
                    (target + at * new.size).store(new.narrow(values))
