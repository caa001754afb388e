"""The device that this folder's tests run on. As a program, it says which, or why there is none.

KVBATON_TEST_DEVICE chooses one where there is no accelerator: `cpu` for the CPU's own kernels, or `triton`
for CUDA's under TRITON_INTERPRET=1.
"""

import os
import sys
from importlib import metadata


def chosen():
    """`ascend`, `cuda`, `cpu` or `triton`."""
    from kvbaton.cli.installation import installed_accelerator

    return os.environ.get("KVBATON_TEST_DEVICE") or installed_accelerator()


def kernels_and_device():
    import torch

    if chosen() == "ascend":
        from kvbaton.kernels.npu import NpuKernels

        return NpuKernels, torch.device("npu", 0)
    if chosen() == "cpu":
        from kvbaton.kernels.cpu import CpuKernels

        return CpuKernels, torch.device("cpu")
    from kvbaton.kernels.triton import TritonKernels

    return TritonKernels, torch.device("cuda:0" if chosen() == "cuda" else "cpu")


def absence():
    """Why the tests cannot run, if they cannot."""
    if not any(metadata.distributions(name="kvbaton")):
        return (
            f"no accelerator can be tested, as {sys.executable} has no kvbaton: set PYTHON to the one with "
            "vLLM for Ascend or CUDA, and there run `pip install -e '.[ascend]'`, or '.[cuda]'"
        )
    from kvbaton.cli.devices import VISIBLE, devices

    if os.environ.get("KVBATON_TEST_DEVICE"):
        return None
    if chosen() == "cpu":
        return f"no accelerator: {sys.executable} has no vLLM for Ascend or CUDA; set PYTHON to one that has"
    if not devices(chosen(), os.environ):
        return f"no accelerator: no {chosen()} device is visible; check the driver and {VISIBLE[chosen()]}"
    return None


if __name__ == "__main__":
    if reason := absence():
        sys.exit(f"kvbaton: error: {reason}")
    print(f"Testing on {chosen()}")
