"""Vector loops that move values, unchanged, between a patch of one block and plain lines.

Value `at` of line `line` lies at `head + line_offsets[line] + value_offsets[at]` in the cache, and at
`plain + line * pitch + at * itemsize` outside it. `order` is one of those in `planes`.
"""

from collections.abc import Iterator

from kvbaton.kernels.cpu.floats import Format, formats
from kvbaton.kernels.cpu.planes import PAIR_LANES, PAIRED, STRIDED
from kvbaton.kernels.cpu.simd import CACHE_LINE, I64, Code, Value, Variable, routine


def _shapes(code: Code, dtype: Value, order: Value, length: Value) -> Iterator[tuple[Format, int, int]]:
    """One branch for each format, number of lines in a vector, and number of values from each."""
    for form in formats(code, dtype, int8=True):
        for paired in code.tiers(order, (PAIRED, 0) if form.size == 2 else (0,)):
            if paired:
                yield form, 2, PAIR_LANES
            else:
                adjacent = length.where(order.compare("!=", STRIDED), 1)
                for lanes in code.tiers(adjacent, (CACHE_LINE // form.size, 16 // form.size, 1)):
                    yield form, 1, lanes


@routine
def gather(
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
    """Return the peak of the floats that were moved, and prefetch as much from `ahead`."""
    for form, together, lanes in _shapes(code, dtype, order, length):
        peak = Variable(code.constant(0, form.bits, together * lanes))
        for line in code.range(count, together):
            row = head + (line_offsets + line * 8).load(I64)
            for at in code.sweep(length, lanes):
                (ahead + (line * length + at * together) * form.size).prefetch(together * lanes * form.size)
                bits = (row + (value_offsets + at * 8).load(I64)).load(form.bits, together * lanes)
                peak.set(peak.get().max(form.magnitude(bits)))
                for nth in range(together):
                    values = bits.shuffle(range(nth, together * lanes, together))
                    (plain + (line + nth) * pitch + at * form.size).store(values)
        if form.dtype.is_floating_point:
            code.result.set(form.peak(peak.get()))


@routine
def scatter(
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
) -> None:
    """Other threads are sure to see the rows only after `publish`."""
    for form, together, lanes in _shapes(code, dtype, order, length):
        interleave = [nth * lanes + lane for lane in range(lanes) for nth in range(together)]
        # Streamed stores want to follow the cache's own order, in which pairs of lines are the inner axis.
        if together == 1:
            walk = ((line, at) for line in code.range(count) for at in code.sweep(length, lanes))
        else:
            walk = ((line, at) for at in code.sweep(length, lanes) for line in code.range(count, together))
        for line, at in walk:
            if together > 1:
                # `plain` is then read out of order, so the processor cannot guess that the next tile follows.
                (plain + count * pitch + (at * count + line * lanes) * form.size).prefetch(CACHE_LINE)
            first, *second = (
                (plain + (line + nth) * pitch + at * form.size).load(form.bits, lanes)
                for nth in range(together)
            )
            target = head + (line_offsets + line * 8).load(I64) + (value_offsets + at * 8).load(I64)
            store = target.stream if together * lanes * form.size == CACHE_LINE else target.store
            store(first.shuffle(interleave, *second))


@routine
def publish(code: Code) -> None:
    code.fence()


@routine
def convert(
    code: Code, source_dtype: Value, source: Value, dtype: Value, target: Value, length: Value
) -> None:
    """Round `length` values to another float dtype."""
    for old in formats(code, source_dtype):
        for new in formats(code, dtype):
            for lanes in code.tiers(length, (16, 1)):
                for at in code.sweep(length, lanes):
                    values = old.widen((source + at * old.size).load(old.bits, lanes))
                    (target + at * new.size).store(new.narrow(values))
