"""Vector loops between lines of floats and a C8 tile. Each step mirrors one of `reference`'s.

The floats are `count` lines of `length` values, placed as `lines.layouts` says. While a loop computes, it
prefetches from `ahead`, the next tile in the cache, so that memory and arithmetic overlap. Packing has two
loops, and each prefetches half. Lines too short for a vector are rare, and go one value at a time.
"""

import torch

from kvbaton.kernels.cpu.floats import Format
from kvbaton.kernels.cpu.lines import layouts
from kvbaton.kernels.cpu.simd import F32, I8, I32, Code, Value, Variable, routine
from kvbaton.kernels.wire import MIN_SCALE, STEP

_SCALE_LANES = (8, 1)
_FLOAT32 = Format(torch.float32)


@routine
def measure(
    code: Code,
    dtype: Value,
    floats: Value,
    pitch: Value,
    stride: Value,
    by_channel: Value,
    count: Value,
    length: Value,
    tile: Value,
    work: Value,
    ahead: Value,
) -> None:
    """Write the tile's scales and offsets, and return the peak.

    `work` holds 12 bytes per line, and is left starting with the scales' reciprocals.
    """
    for lines in layouts(code, dtype, floats, pitch, stride):
        form, together = lines.form, lines.together
        for centred in code.tiers(by_channel, (1, 0)):
            key = form.ordered if centred else form.magnitude
            lows, highs = work + count * 4, work + count * 8
            for lanes in code.tiers(length, (lines.lanes, 1)):
                cursor = Variable(ahead)
                for line in code.range(count, together):
                    low = Variable(code.constant(form.most, form.bits, together * lanes))
                    high = Variable(code.constant(~form.most, form.bits, together * lanes))
                    for at in code.sweep(length, lanes):
                        _prefetch(cursor, together * lanes * form.size // 2)
                        keys = key(lines.bits(line, at, lanes))
                        low.set(low.get().min(keys))
                        high.set(high.get().max(keys))
                    (highs + line * form.size).store(high.get().fold("max", together))
                    if centred:
                        (lows + line * form.size).store(low.get().fold("min", together))
            _scales(code, form, lows if centred else None, highs, count, tile, work)


def _scales(
    code: Code, form: Format, lows: Value | None, highs: Value, count: Value, tile: Value, reciprocals: Value
) -> None:
    """A loop of its own, so that one division serves many lines and no line waits for it."""
    for lanes in code.tiers(count, _SCALE_LANES):
        peak = Variable(code.constant(0, form.bits, lanes))
        for line in code.sweep(count, lanes):
            high = form.ordered((highs + line * form.size).load(form.bits, lanes))
            peak.set(peak.get().max(form.magnitude(high)))
            reach = form.widen(high)
            if lows:
                low = form.ordered((lows + line * form.size).load(form.bits, lanes))
                peak.set(peak.get().max(form.magnitude(low)))
                offset = form.widen(low) * 0.5 + form.widen(high) * 0.5 + 0.0
                reach = (form.widen(high) - offset).max(offset - form.widen(low))
                (tile + (count + line) * 4).store(offset)
            scale = (reach * STEP).max(MIN_SCALE)
            (tile + line * 4).store(scale)
            (reciprocals + line * 4).store(scale.like(1.0) / scale)
        code.result.set(form.peak(peak.get()))


@routine
def quantize(
    code: Code,
    dtype: Value,
    floats: Value,
    pitch: Value,
    stride: Value,
    by_channel: Value,
    count: Value,
    length: Value,
    tile: Value,
    work: Value,
    ahead: Value,
) -> None:
    """Write the int8 lines of a tile that has just been measured."""
    for lines in layouts(code, dtype, floats, pitch, stride):
        form, together = lines.form, lines.together
        for centred in code.tiers(by_channel, (1, 0)):
            body = tile + count * (8 if centred else 4)
            for lanes in code.tiers(length, (lines.lanes, 1)):
                cursor = Variable(ahead + (count * length * form.size >> 1))
                for line in code.range(count, together):
                    reciprocals = _floats(work, line, together)
                    offsets = _floats(tile, count + line, together) if centred else []
                    for at in code.sweep(length, lanes):
                        _prefetch(cursor, together * lanes * form.size // 2)
                        for nth, values in enumerate(lines.load(line, at, lanes)):
                            steps = (values - offsets[nth] if centred else values) * reciprocals[nth]
                            # Nothing is out of range, but saturating packs are the cheapest way to narrow.
                            narrow = steps.round().max(-128).min(127).cast("trunc", I8)
                            (body + (line + nth) * length + at).store(narrow)


@routine
def dequantize(
    code: Code,
    dtype: Value,
    floats: Value,
    pitch: Value,
    stride: Value,
    by_channel: Value,
    count: Value,
    length: Value,
    tile: Value,
    ahead: Value,
) -> None:
    reach = _reach(code, by_channel, count, tile)
    for lines in layouts(code, dtype, floats, pitch, stride):
        form, together = lines.form, lines.together
        # Only the one-value loop clamps, and it takes the tiles that could overflow.
        vector_length = length.where(reach.compare("<", form.largest), 1)
        for centred in code.tiers(by_channel, (1, 0)):
            body = tile + count * (8 if centred else 4)
            for lanes in code.tiers(vector_length, (lines.lanes, 1)):
                cursor = Variable(ahead)
                for line in code.range(count, together):
                    scales = _floats(tile, line, together)
                    offsets = _floats(tile, count + line, together) if centred else []
                    for at in code.sweep(length, lanes):
                        _prefetch(cursor, together * lanes * form.size)
                        decoded = []
                        for nth, scale in enumerate(scales):
                            steps = (body + (line + nth) * length + at).load(I8, lanes)
                            values = steps.cast("sext", I32).cast("sitofp", F32) * scale
                            values = values + offsets[nth] if centred else values
                            if lanes == 1:
                                values = values.max(-form.largest).min(form.largest)
                            decoded.append(values)
                        lines.store(line, at, decoded)


def _reach(code: Code, by_channel: Value, count: Value, tile: Value) -> Value:
    """A bound on the magnitude of what a tile decodes to."""
    reach = Variable(code.constant(0.0, F32))
    for lanes in code.tiers(count, _SCALE_LANES):
        scale, offset = (Variable(code.constant(0, I32, lanes)) for _ in range(2))
        for line in code.sweep(count, lanes):
            # A tile without offsets reads its scales twice, which only loosens the bound.
            for peak, index in ((scale, line), (offset, count * by_channel + line)):
                peak.set(peak.get().max(_FLOAT32.magnitude((tile + index * 4).load(I32, lanes))))
        greatest = [_FLOAT32.widen(peak.get().reduce("max")) for peak in (scale, offset)]
        reach.set(greatest[0] * 128.0 + greatest[1])
    return reach.get()


def _floats(table: Value, index: Value, count: int) -> list[Value]:
    return [(table + (index + nth) * 4).load(F32) for nth in range(count)]


def _prefetch(cursor: Variable, size: int) -> None:
    cursor.get().prefetch(size)
    cursor.set(cursor.get() + size)
