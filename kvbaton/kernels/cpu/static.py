"""The vector loop that quantizes to a receiver's static scales, and those scales as it sees them."""

import numpy as np

from kvbaton.kernels.cpu.floats import formats
from kvbaton.kernels.cpu.simd import F32, I8, I32, Code, Value, Variable, routine
from kvbaton.kernels.wire import DTYPES, Scales

# The address of float32 [head, channel], or 0, and the index of the dtype to which products are rounded.
INVERSE = np.dtype([("address", np.int64), ("dtype", np.int64)])


class InverseTable:
    """Owns one record for each plane, and all that their addresses point to."""

    def __init__(self, scales: Scales) -> None:
        self.records = np.zeros(len(scales.inverses), INVERSE)
        self._widened = []
        for index, inverse in enumerate(scales.inverses):
            if inverse is not None:
                self._widened.append(inverse.float().contiguous())
                self.records[index] = self._widened[-1].data_ptr(), DTYPES.index(inverse.dtype)


@routine
def quantize_static(
    code: Code,
    dtype: Value,
    floats: Value,
    product_dtype: Value,
    inverses: Value,
    by_channel: Value,
    count: Value,
    length: Value,
    tile: Value,
) -> None:
    """`reference.quantize` over `count` adjacent lines of `length` floats. Returns how many were clipped."""
    for form in formats(code, dtype):
        for product in formats(code, product_dtype):
            for per_line in code.tiers(by_channel, (1, 0)):
                for lanes in code.tiers(length, (32, 4, 1)):
                    clipped = Variable(code.constant(0, I32, lanes))
                    for line in code.range(count):
                        for start in code.range(length, lanes):
                            at = start.min(length - lanes)
                            index = line * length + at
                            values = form.widen((floats + index * form.size).load(form.bits, lanes))
                            if form != product:
                                values = product.widen(product.narrow(values))
                            if per_line:
                                values *= (inverses + line * 4).load(F32)
                            else:
                                values *= (inverses + at * 4).load(F32, lanes)
                            # One step beyond the range is enough to tell that a value was clipped.
                            steps = product.widen(product.narrow(values)).max(-129.0).min(128.0).round()
                            kept = steps.max(-128).min(127)
                            (tile + index).store(kept.cast("trunc", I8))
                            # A line's last vector may overlap the one before, whose lanes are counted.
                            fresh = steps.lane_numbers().compare(">=", (start - at).cast("trunc", I32))
                            clipped.set(clipped.get() + ((steps ^ kept) & 1).where(fresh, 0))
                    code.result.set(clipped.get().reduce("add"))
