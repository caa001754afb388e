"""Attention on a CPU over an int8 paged cache with static scales, which is never expanded.

From the outside in: `layer` turns tensors into addresses, `jobs` walks a step in Numba on torch's threads,
and `loops` are the vector loops.
"""

from kvbaton.kernels.attention.layer import MULTIPLE, Batch, C8Attention, precompile

__all__ = ["MULTIPLE", "Batch", "C8Attention", "precompile"]
