"""The kernels that serve on Ascend, made of torch's and torch_npu's operators.

`batches` gathers a frame's like runs, `memory` moves their rows out of and into the cache, `tiles` turns
rows into the wire's bytes and back, and `kernels` joins the three.
"""

from kvbaton.kernels.npu.kernels import NpuKernels

__all__ = ["NpuKernels"]
