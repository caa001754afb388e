"""Prints, as JSON, the PTX of what `TritonKernels` launches for a frame. Triton's own compiler makes it, and
its ptxas turns it into an H100's code, with no GPU: only the driver is stood in for.

Run as `python -m tests.kernels.triton_ptx LAYOUT DTYPE WIDTH ENCODING`, with Triton on the path.
"""

import functools
import json
import sys
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

from kvbaton.kernels.triton import TritonKernels, tiles
from kvbaton.kernels.wire import Encoding, Scales
from tests.device.caches import empty
from tests.kernels.caches import frame, run

triton.runtime.driver.set_active(
    types.SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
)
ptx = {}


def compile_only(launch, name, *args, **options):
    compiled = launch(*args, **{**options, "warmup": True})
    assert compiled.asm["cubin"]
    ptx[name] = compiled.asm["ptx"]


for name in ("pack", "unpack"):
    kernel = getattr(tiles, name)
    kernel.run = functools.partial(compile_only, kernel.run, name)

layout, dtype, width, encoding = (
    sys.argv[1],
    getattr(torch, sys.argv[2]),
    int(sys.argv[3]),
    Encoding[sys.argv[4]],
)
stored = torch.int8 if encoding == Encoding.STATIC else dtype
source, target = (empty(layout, kind, 1, 256, 8, width, block_size=16) for kind in (dtype, stored))
runs, wire = frame(source, [run(plane, 0, 256, encoding, dtype=stored) for plane in (0, 1)])
scales = Scales((torch.ones(8, width, dtype=dtype),) * 2) if encoding == Encoding.STATIC else None
TritonKernels(source.planes).pack(runs, source.blocks, wire, scales)
TritonKernels(target.planes).unpack(runs, target.blocks, wire)
print(json.dumps(ptx))
