"""Vector loops between lines of floats and a C8 tile. Each step mirrors one of `reference`'s.

The floats are `count` lines of `length` values, `pitch` bytes apart. While a loop computes, it prefetches
as many bytes from `ahead`, the next tile in the cache, so that memory and arithmetic overlap.
"""

from collections.abc import Iterator

from kvbaton.kernels.cpu.floats import Format, formats
from kvbaton.kernels.cpu.simd import F32, I8, I32, Code, Value, Variable, routine
from kvbaton.kernels.wire import MIN_SCALE, STEP

# 32 values make one AVX2 register of int8. Shorter lines are rare, and go one value at a time.
_LANES = (32, 1)


def _kinds(code: Code, dtype: Value, by_channel: Value) -> Iterator[tuple[Format, bool]]:
    for form in formats(code, dtype):
        for centred in code.tiers(by_channel, (1, 0)):
            yield form, bool(centred)


@routine
def measure(
    code: Code,
    dtype: Value,
    by_channel: Value,
    floats: Value,
    pitch: Value,
    count: Value,
    length: Value,
    tile: Value,
    work: Value,
    ahead: Value,
) -> None:
    """Write the tile's scales and offsets, and return the peak. Leaves the scales' reciprocals in `work`.

    `work` holds 12 bytes per line. Scales are made in a loop of their own, many lines to an instruction.
    """
    lows, highs = work + count * 4, work + count * 8
    for form, centred in _kinds(code, dtype, by_channel):
        key = form.ordered if centred else form.magnitude
        for lanes in code.tiers(length, _LANES):
            for line in code.range(count):
                low = Variable(code.constant(form.most, form.bits, lanes))
                high = Variable(code.constant(~form.most, form.bits, lanes))
                for at in code.sweep(length, lanes):
                    (ahead + ((line * length + at) * form.size >> 1)).prefetch(lanes * form.size // 2)
                    keys = key((floats + line * pitch + at * form.size).load(form.bits, lanes))
                    low.set(low.get().min(keys))
                    high.set(high.get().max(keys))
                (highs + line * form.size).store(high.get().reduce("smax"))
                if centred:
                    (lows + line * form.size).store(low.get().reduce("smin"))

        for lanes in code.tiers(count, (8, 1)):
            peak = Variable(code.constant(0, form.bits, lanes))
            for line in code.sweep(count, lanes):
                top = key((highs + line * form.size).load(form.bits, lanes))
                peak.set(peak.get().max(form.magnitude(top)))
                reach = form.widen(top)
                if centred:
                    bottom = key((lows + line * form.size).load(form.bits, lanes))
                    peak.set(peak.get().max(form.magnitude(bottom)))
                    offset = form.widen(bottom) * 0.5 + reach * 0.5 + 0.0
                    reach = (reach - offset).max(offset - form.widen(bottom))
                    (tile + (count + line) * 4).store(offset)
                scale = (reach * STEP).max(MIN_SCALE)
                (tile + line * 4).store(scale)
                (work + line * 4).store(scale.like(1.0) / scale)
            code.result.set(form.peak(peak.get()))


@routine
def quantize(
    code: Code,
    dtype: Value,
    by_channel: Value,
    floats: Value,
    pitch: Value,
    count: Value,
    length: Value,
    tile: Value,
    work: Value,
    ahead: Value,
) -> None:
    """Write the int8 lines of a tile that has just been measured and found finite."""
    for form, centred in _kinds(code, dtype, by_channel):
        lines = tile + count * (8 if centred else 4)
        for lanes in code.tiers(length, _LANES):
            for line in code.range(count):
                reciprocal = (work + line * 4).load(F32)
                offset = (tile + (count + line) * 4).load(F32) if centred else None
                for at in code.sweep(length, lanes):
                    (ahead + (((count + line) * length + at) * form.size >> 1)).prefetch(
                        lanes * form.size // 2
                    )
                    values = form.widen((floats + line * pitch + at * form.size).load(form.bits, lanes))
                    steps = ((values - offset if offset else values) * reciprocal).round()
                    # Nothing is out of range, but saturating packs are the cheapest way to narrow.
                    (lines + line * length + at).store(steps.max(-128).min(127).cast("trunc", I8))


@routine
def dequantize(
    code: Code,
    dtype: Value,
    by_channel: Value,
    floats: Value,
    pitch: Value,
    count: Value,
    length: Value,
    tile: Value,
    ahead: Value,
) -> None:
    for form, centred in _kinds(code, dtype, by_channel):
        lines = tile + count * (8 if centred else 4)
        for lanes in code.tiers(length, _LANES):
            for line in code.range(count):
                scale = (tile + line * 4).load(F32)
                offset = (tile + (count + line) * 4).load(F32) if centred else None
                for at in code.sweep(length, lanes):
                    (ahead + (line * length + at) * form.size).prefetch(lanes * form.size)
                    steps = (lines + line * length + at).load(I8, lanes)
                    values = steps.cast("sext", I32).cast("sitofp", F32) * scale
                    values = values + offset if offset else values
                    values = values.max(-form.largest).min(form.largest)
                    (floats + line * pitch + at * form.size).store(form.narrow(values))
