"""The cache's float formats, held as integer bits: comparing those is cheap, and cannot lose a NaN."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from kvbaton.kernels.cpu.simd import F16, F32, I8, I16, I32, Code, Value
from kvbaton.kernels.wire import DTYPES, FLOATS

# A *peak* is a greatest magnitude as float32 bits, which puts NaN above infinity. These are the least
# peaks that round to infinity in each of DTYPES. Int8 clips any finite value.
OVERFLOW = (0x7F800000, 0x7F7F8000, 0x477FF000, 0x7F800000)


@dataclass(frozen=True)
class Format:
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return self.dtype.itemsize

    @property
    def bits(self) -> Any:
        return {4: I32, 2: I16, 1: I8}[self.size]

    @property
    def largest(self) -> float:
        return torch.finfo(self.dtype).max

    @property
    def most(self) -> int:
        """Every bit but the sign."""
        return (1 << 8 * self.size - 1) - 1

    def magnitude(self, bits: Value) -> Value:
        return bits & self.most

    def ordered(self, bits: Value) -> Value:
        """Integers that sort as the floats do. It is its own inverse."""
        return bits ^ self.magnitude(bits >> (8 * self.size - 1))

    def widen(self, bits: Value) -> Value:
        if self.dtype == torch.float16:
            return bits.cast("bitcast", F16).cast("fpext", F32)
        if self.dtype == torch.bfloat16:
            bits = bits.cast("zext", I32) << 16
        return bits.cast("bitcast", F32)

    def narrow(self, values: Value) -> Value:
        """The bits nearest to finite float32 values, ties to even."""
        if self.dtype == torch.float16:
            return values.cast("fptrunc", F16).cast("bitcast", I16)
        if self.dtype == torch.bfloat16:
            return (round_to_upper_half(values) >> 16).cast("trunc", I16)
        return values.cast("bitcast", I32)

    def peak(self, magnitudes: Value) -> Value:
        return self.widen(magnitudes.reduce("max")).cast("bitcast", I32)


def round_to_upper_half(values: Value) -> Value:
    """Words whose upper halves are the bfloat16 nearest to finite float32 values, ties to even."""
    bits = values.cast("bitcast", I32)
    return bits + 0x7FFF + ((bits >> 16) & 1)


def formats(code: Code, dtype: Value, *, int8: bool = False) -> Iterator[Format]:
    """One branch for each format, chosen by an index into DTYPES. An int8 one has only a size and bits."""
    for index in code.tiers(dtype, range(len(DTYPES if int8 else FLOATS))[::-1]):
        yield Format(DTYPES[index])
