"""The kernels that serve on a CPU.

From the outside in: `kernels` turns tensors into addresses, `frames` and `tiles` walk a frame in Numba, and
`moves`, `quantize` and `static` are the vector loops, written with `lines`, `floats` and `simd`.
"""

from kvbaton.kernels.cpu.compiled import precompile
from kvbaton.kernels.cpu.kernels import CpuKernels

__all__ = ["CpuKernels", "precompile"]
