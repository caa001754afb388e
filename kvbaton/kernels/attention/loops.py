"""The vector loops of attention. Pitches are in bytes, and scores are logarithms to base 2.

A query row's *state* is its float32 weighted sum of values, then LANES partial sums of the weights, then
LANES copies of its highest score so far, to which the weights are relative.
"""

import math

from kvbaton.kernels.cpu.simd import F32, I8, I32, Code, Value, Variable, routine

LANES = 16
ROWS = 4  # that share one load from the cache
LOWEST = -3e38  # finite, so that a row which has seen nothing can be subtracted from itself
_NEGLIGIBLE = -60.0  # far below float32's precision, and far above its slow subnormals
_TAYLOR = [math.log(2) ** order / math.factorial(order) for order in range(7)]


@routine
def multiply(
    code: Code,
    rows: Value,
    lanes: Value,
    weights: Value,
    weight_pitch: Value,
    lines: Value,
    line_pitch: Value,
    count: Value,
    length: Value,
    target: Value,
    target_pitch: Value,
    ahead: Value,
) -> None:
    """Add float32 weights [rows, count] times int8 lines [count, length] to float32 target [rows, length].

    Both of attention's products are this one, as K's lines are channels and V's are tokens. `lanes` is 64,
    32 or 16, and divides `length`. As many bytes as are read are prefetched from `ahead`.
    """
    for height in code.tiers(rows, range(ROWS, 0, -1)):
        for width in code.tiers(lanes, (64, 32, 16)):
            for at in code.range(length, width):
                places = [target + target_pitch * row + at * 4 for row in range(height)]
                sums = [Variable(place.load(F32, width)) for place in places]
                for line in code.range(count):
                    (ahead + at * count + line * width).prefetch(width)
                    values = (lines + line * line_pitch + at).load(I8, width).cast("sitofp", F32)
                    for row, total in enumerate(sums):
                        weight = (weights + weight_pitch * row + line * 4).load(F32)
                        total.set(values.multiply_add(weight, total.get()))
                for place, total in zip(places, sums, strict=True):
                    place.store(total.get())


@routine
def weigh(code: Code, scores: Value, length: Value, visible: Value, state: Value, width: Value) -> None:
    """Turn a row's `length` scores into weights, zero from `visible` on, and bring its state into line."""
    positions = code.constant(0, I32, LANES).lane_numbers()
    sums, highest = state + width * 4, state + (width + LANES) * 4

    def shown(at: Value, values: Value, otherwise: float) -> Value:
        return values.where(positions.compare("<", (visible - at).cast("trunc", I32)), otherwise)

    old = highest.load(F32, LANES)
    peak = Variable(old)
    for at in code.range(length, LANES):
        peak.set(peak.get().max(shown(at, (scores + at * 4).load(F32, LANES), LOWEST)))
    new = peak.get()
    for bit in range(LANES.bit_length() - 1):
        new = new.max(new.shuffle([lane ^ 1 << bit for lane in range(LANES)]))
    highest.store(new)

    decay = _exp2(old - new)
    for at in code.range(width, LANES):
        (state + at * 4).store((state + at * 4).load(F32, LANES) * decay)
    total = Variable(sums.load(F32, LANES) * decay)
    for at in code.range(length, LANES):
        weights = shown(at, _exp2((scores + at * 4).load(F32, LANES) - new), 0.0)
        (scores + at * 4).store(weights)
        total.set(total.get() + weights)
    sums.store(total.get())


def _exp2(powers: Value) -> Value:
    """For powers up to 0, within 2e-7 of the result. A NaN stays one."""
    powers = powers.like(_NEGLIGIBLE).max(powers)
    whole = powers.round()
    fraction = powers - whole.cast("sitofp", F32)
    series = powers.like(_TAYLOR[-1])
    for term in reversed(_TAYLOR[:-1]):
        series = series.multiply_add(fraction, term)
    return series * ((whole + 127) << 23).cast("bitcast", F32)


@routine
def count(code: Code, counter: Value, amount: Value) -> None:
    """Add to an int64 that other threads add to, and return what it was."""
    code.result.set(counter.fetch_add(amount).cast("trunc", I32))
