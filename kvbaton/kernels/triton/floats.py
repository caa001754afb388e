"""Values as they are stored, which is as integers of their size, and as float32.

bfloat16 is converted with integer arithmetic, because Triton's interpreter rounds it wrongly. So the code
that is tested there is the code that a GPU runs.
"""

# Triton compiles what follows a `return` too, so branches that return different types need their `else`.
# ruff: noqa: RET505

import triton
import triton.language as tl

from kvbaton.kernels.wire import DTYPES

FLOAT32, BFLOAT16, FLOAT16, INT8 = map(tl.constexpr, range(len(DTYPES)))
# Added to a small float32, this leaves the nearest whole number, ties to even, in its lowest bits.
_ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit
def pointer(address, DTYPE: tl.constexpr, ALIGNMENT: tl.constexpr):
    """The hint is given here because one on the result of a call is lost when the call is inlined."""
    bits: tl.constexpr = tl.int32 if DTYPE == FLOAT32 else tl.int8 if DTYPE == INT8 else tl.int16
    return tl.multiple_of(address.to(tl.pointer_type(bits)), ALIGNMENT)


@triton.jit
def widen(bits, DTYPE: tl.constexpr):
    if DTYPE == FLOAT32:
        return bits.to(tl.float32, bitcast=True)
    elif DTYPE == BFLOAT16:
        return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        return bits.to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def narrow(values, DTYPE: tl.constexpr):
    """To the nearest, ties to even. For int8, the values must be within its range."""
    if DTYPE == FLOAT32:
        return values.to(tl.int32, bitcast=True)
    elif DTYPE == BFLOAT16:
        bits = values.to(tl.int32, bitcast=True)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)
    elif DTYPE == FLOAT16:
        return values.to(tl.float16).to(tl.int16, bitcast=True)
    else:
        return (values + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def overflows(values, DTYPE: tl.constexpr):
    """Whether any value is not finite once it is narrowed. Magnitudes are in the order of their bits."""
    largest = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    if DTYPE == BFLOAT16:
        return largest >= 0x7F7F8000
    elif DTYPE == FLOAT16:
        return largest >= 0x477FF000
    else:
        return largest >= 0x7F800000
