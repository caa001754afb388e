"""Pack and unpack against a plain gather copy of the same blocks: `python -m benchmarks.kernels`.

One thread moves a prompt's scattered blocks through one slot, a frame at a time. The copy is the faster of
torch's `index_select` and a compiled loop of one `memcpy` per block. Contestants take turns, each starts
from the same state of the processor's caches, and each keeps its best time. Speeds count cache bytes.

Beside a vLLM for CUDA or Ascend, it measures that accelerator instead: see `benchmarks/device.py`.
"""

import argparse
import ctypes
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import torch

from benchmarks import device
from kvbaton.kernels.cpu import CpuKernels
from kvbaton.kernels.wire import DTYPES, Blocks, Lines, Pages
from kvbaton.kv_transfer import codec
from kvbaton.kv_transfer.layout import CPU_LAYOUTS
from kvbaton.kv_transfer.planes import Plane, Shard
from kvbaton.protocol.messages import Format, Piece
from tests.device import machine

TOKENS = 2048
TARGET = 0.5
CASES = (("vec", torch.float32), ("vec", torch.bfloat16), ("vec", torch.float16), ("amx", torch.bfloat16))
COLUMNS = ("c8 pack", "c8 unpack", "raw pack", "raw unpack")


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    width: int


SHAPES = {"135M": Shape(30, 3, 64), "8B": Shape(32, 8, 128)}

_memcpy = ctypes.CDLL(None).memcpy
_memcpy.argtypes, _memcpy.restype = [ctypes.c_size_t] * 3, None


def _copy_blocks(layers: Blocks, blocks: Blocks, block_bytes: int, slot: int) -> None:
    for layer in layers:
        for block in blocks:
            _memcpy(slot, layer + block * block_bytes, block_bytes)
            slot += block_bytes


_compiled_copy = numba.njit(_copy_blocks)


class Bench:
    """A cache twice the prompt's size, shaped like vLLM's, and the ways to move the prompt's blocks."""

    def __init__(self, shape: Shape, isa: str, dtype: torch.dtype, block_size: int, slot_bytes: int) -> None:
        count = TOKENS // block_size
        values = torch.randn(2 * count, shape.heads, 2, block_size * shape.width).to(dtype)
        self._layers = [values.clone() for _ in range(shape.layers)]
        self._blocks = np.random.default_rng(0).permutation(2 * count)[:count]
        self._kernels = CpuKernels(
            [
                Pages(CPU_LAYOUTS[isa][lines].view(layer[:, :, lines], block_size), lines)
                for layer in self._layers
                for lines in Lines
            ]
        )
        planes = [
            Plane(str(layer), lines.name, shape.heads, shape.width, lines, DTYPES.index(dtype))
            for layer in range(shape.layers)
            for lines in Lines
        ]
        self._shard = Shard(tuple(planes), 0, 1)
        layer_bytes = values[:count].nbytes
        self.cache_bytes = shape.layers * layer_bytes
        step = max(1, slot_bytes // layer_bytes)
        self._frames = [
            range(first, min(first + step, shape.layers)) for first in range(0, shape.layers, step)
        ]
        self._slot = torch.zeros(step * layer_bytes, dtype=torch.uint8)

    def contestants(self) -> dict[str, Callable[[], None]]:
        """In the order in which they must run: an unpack reads the frames that its pack left in the slot."""
        found = {"index_select": self._index_select(), "memcpy": self._memcpy()}
        for name, wanted in (("c8", "c8"), ("raw", "none")):
            found[f"{name} pack"] = self._kernel(self._kernels.pack, wanted)
            found[f"{name} unpack"] = self._kernel(self._kernels.unpack, wanted)
        return found

    def _index_select(self) -> Callable[[], None]:
        index, layers = torch.from_numpy(self._blocks), [layer.flatten(1) for layer in self._layers]
        targets = self._slot.view(layers[0].dtype).view(-1, len(index), layers[0].shape[1]).unbind()

        def run() -> None:
            for frame in self._frames:
                for layer, target in zip(frame, targets, strict=False):
                    torch.index_select(layers[layer], 0, index, out=target)

        return run

    def _memcpy(self) -> Callable[[], None]:
        frames = [np.array([self._layers[layer].data_ptr() for layer in frame]) for frame in self._frames]
        block_bytes = self._layers[0][0].nbytes

        def run() -> None:
            for layers in frames:
                _compiled_copy(layers, self._blocks, block_bytes, self._slot.data_ptr())

        return run

    def _kernel(self, kernel: Callable[..., bool | None], name: Any) -> Callable[[], None]:
        planes = self._shard.planes
        wanted = Format(name, tuple(plane.dtype for plane in planes), TOKENS)
        pieces = [Piece(index, 0, plane.heads, 0, TOKENS) for index, plane in enumerate(planes)]
        frames = [
            codec.runs(self._shard, pieces[2 * at.start : 2 * at.stop], wanted)[0] for at in self._frames
        ]

        def run() -> None:
            for runs in frames:
                if kernel(runs, self._blocks, self._slot) is False:
                    raise RuntimeError("pack met a value that is not finite, and stopped early")

        return run


def best_seconds(bench: Bench, repeats: int, warm: bool) -> dict[str, float]:
    contestants = bench.contestants()
    best = dict.fromkeys(contestants, float("inf"))
    ballast = torch.ones(64 << 20)
    for _ in range(repeats):
        for name, run in contestants.items():
            if warm:
                run()
            else:
                ballast.sum()
            started = time.thread_time()
            run()
            best[name] = min(best[name], time.thread_time() - started)
    return best


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, action="append")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--block-size", type=int, default=128, choices=(32, 64, 128, 256))
    parser.add_argument("--slot-mib", type=int, default=16, help="a frame holds at least one layer")
    parser.add_argument(
        "--warm", action="store_true", help="start from a run of the same work, not from memory"
    )
    parser.add_argument("--device", action="store_true", help="measure a CPU as an accelerator is measured")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if options.device or machine.chosen() != "cpu":
        return device.main(options.repeats, SHAPES["8B"].layers)

    print(f"| shape | layout | dtype | copy GB/s | {' | '.join(COLUMNS)} |\n" + "|---" * 8 + "|")
    ratios = []
    for name in options.shape or SHAPES:
        for isa, dtype in CASES:
            bench = Bench(SHAPES[name], isa, dtype, options.block_size, options.slot_mib << 20)
            seconds = best_seconds(bench, options.repeats, options.warm)
            copy, fastest = min((seconds[way], way) for way in ("index_select", "memcpy"))
            row = [copy / seconds[column] for column in COLUMNS]
            ratios += row
            cells = [
                name,
                isa,
                str(dtype).removeprefix("torch."),
                f"{bench.cache_bytes / copy / 1e9:.1f} ({fastest})",
            ]
            print(f"| {' | '.join(cells + [f'{ratio:.2f}' for ratio in row])} |")
    met = min(ratios) >= TARGET
    print(f"\nLowest ratio {min(ratios):.2f}, target at least {TARGET}: {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
