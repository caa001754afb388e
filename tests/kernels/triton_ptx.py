"""Prints, as JSON, the PTX of what `TritonKernels` launches for a frame. Triton's own compiler makes it, and
its ptxas turns it into an H100's code, with no GPU: only the driver is stood in for.

Run as `python -m tests.kernels.triton_ptx LAYOUT DTYPE WIDTH ENCODING`, with Triton on the path. `hybrid SD`
or `hybrid DS` compiles the planes that travel as they are.
"""

import functools
import json
import sys
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

from kvbaton.kernels.triton import TritonKernels, tiles
from kvbaton.kernels.wire import Encoding, Lines, Pages, Scales
from tests.device.caches import empty, hybrid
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


def attention(layout, dtype, width, encoding):
    dtype, width, encoding = getattr(torch, dtype), int(width), Encoding[encoding]
    stored = torch.int8 if encoding == Encoding.STATIC else dtype
    source, target = (empty(layout, kind, 1, 256, 8, width, block_size=16) for kind in (dtype, stored))
    runs, wire = frame(source, [run(plane, 0, 256, encoding, dtype=stored) for plane in (0, 1)])
    scales = Scales((torch.ones(8, width, dtype=dtype),) * 2) if encoding == Encoding.STATIC else None
    TritonKernels(source.planes).pack(runs, source.blocks, wire, scales)
    TritonKernels(target.planes).unpack(runs, target.blocks, wire)


def exact(conv_order):
    """A hybrid's planes, with an indexer's keys and scales, and a packed latent."""
    cache = hybrid(conv_order, torch.float32, 4, 128, cuts=2)
    for width, dtype in ((128, torch.int8), (1, torch.float32), (656, torch.int8)):
        cache.planes.append(Pages(torch.zeros(5, 1, 1, 64, 1, width, dtype=dtype), Lines.TOKEN))
    kinds = enumerate(pages.view.dtype for pages in cache.planes)
    runs, wire = frame(cache, [run(at, 0, 3, Encoding.RAW, dtype=kind) for at, kind in kinds])
    kernels = TritonKernels(cache.planes)
    kernels.pack(runs, cache.blocks, wire)
    kernels.unpack(runs, cache.blocks, wire)


if sys.argv[1] == "hybrid":
    exact(sys.argv[2])
else:
    attention(*sys.argv[1:])
print(json.dumps(ptx))
