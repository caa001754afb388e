"""How the quantizing loops read and write lines of floats, so that one loop serves both layouts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from kvbaton.kernels.cpu.floats import Format, formats, round_to_upper_half
from kvbaton.kernels.cpu.planes import PAIR_LANES
from kvbaton.kernels.cpu.simd import F32, I32, Code, Value


@dataclass(frozen=True)
class PlainLines:
    """Contiguous lines, `pitch` bytes apart."""

    form: Format
    first: Value
    pitch: Value

    together: ClassVar[int] = 1  # lines that one access covers
    lanes: ClassVar[int] = 32  # one AVX2 register of int8

    def bits(self, line: Value, at: Value, lanes: int) -> Value:
        return (self.first + line * self.pitch + at * self.form.size).load(self.form.bits, lanes)

    def load(self, line: Value, at: Value, lanes: int) -> list[Value]:
        return [self.form.widen(self.bits(line, at, lanes))]

    def store(self, line: Value, at: Value, values: Sequence[Value]) -> None:
        (self.first + line * self.pitch + at * self.form.size).store(self.form.narrow(values[0]))


@dataclass(frozen=True)
class PairedLines:
    """bfloat16 lines that share 32-bit words two by two. Stretches of PAIR_LANES words are `stride` apart."""

    form: Format
    first: Value
    pitch: Value
    stride: Value

    together: ClassVar[int] = 2
    lanes: ClassVar[int] = PAIR_LANES

    def _address(self, line: Value, at: Value) -> Value:
        stretch, word = at >> (PAIR_LANES.bit_length() - 1), at & (PAIR_LANES - 1)
        return self.first + line * self.pitch + stretch * self.stride + word * 4

    def bits(self, line: Value, at: Value, lanes: int) -> Value:
        return self._address(line, at).load(self.form.bits, 2 * lanes)

    def load(self, line: Value, at: Value, lanes: int) -> list[Value]:
        words = self._address(line, at).load(I32, lanes)
        return [half.cast("bitcast", F32) for half in (words << 16, words & ~0xFFFF)]

    def store(self, line: Value, at: Value, values: Sequence[Value]) -> None:
        even, odd = (round_to_upper_half(value) for value in values)
        self._address(line, at).store(((even >> 16) & 0xFFFF) ^ (odd & ~0xFFFF))


def layouts(
    code: Code, dtype: Value, first: Value, pitch: Value, stride: Value
) -> Iterator[PlainLines | PairedLines]:
    """One branch for each format and layout. A `stride` of 0 means plain lines."""
    for form in formats(code, dtype):
        for paired in code.tiers(stride, (1, 0) if form.dtype == torch.bfloat16 else (0,)):
            yield PairedLines(form, first, pitch, stride) if paired else PlainLines(form, first, pitch)
