"""The kernels that serve on CUDA. `kernels` describes a frame to the device, and `tiles` runs there."""

from kvbaton.kernels.triton.kernels import TritonKernels

__all__ = ["TritonKernels"]
