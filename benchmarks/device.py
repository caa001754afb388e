"""Pack and unpack on an accelerator, against a device copy. `benchmarks.kernels` runs this if it finds one.

The ratios are of time on the device, for a whole prompt of an 8B model in scattered blocks against one
contiguous copy of as many bytes. Each contestant is queued behind a long fill, which hides the host's part
and empties the device's caches. The speeds include the host's part, in frames of 16 MiB as in a hand-over.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kvbaton.kernels.wire import DTYPES, Pages
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.frames import cut
from kvbaton.kv_transfer.planes import Plane, Shard
from kvbaton.protocol.messages import Format, Piece
from tests.device import caches, machine

TARGET = 0.7
TOKENS, HEADS, WIDTH, DTYPE = 2048, 8, 128, torch.bfloat16
# With their engines' default block sizes.
CUDA, ASCEND = {"cuda-nhd": 16, "cuda-hnd": 16}, {"nd-paged": 128, "hnd-paged": 128, "nz": 128}


class HostEvent:
    """Lets the same code run on a CPU."""

    def record(self) -> None:
        self.at = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "HostEvent") -> float:
        return (end.at - self.at) * 1000


class Bench:
    def __init__(self, layout: str, block_size: int, layers: int) -> None:
        kind, device = machine.kernels_and_device()
        cache, twins = (
            caches.empty(layout, DTYPE, layers, TOKENS, HEADS, WIDTH, block_size),
            caches.Twins(device),
        )
        self._memory = twins.of(cache.storage)
        self._kernels = kind([Pages(twins.of(pages.view), pages.lines) for pages in cache.planes])
        self._blocks, self._runtime = cache.blocks, torch.get_device_module(device)
        self._event = HostEvent if device.type == "cpu" else partial(self._runtime.Event, enable_timing=True)
        planes = (Plane("", "", HEADS, WIDTH, pages.lines, DTYPES.index(DTYPE)) for pages in cache.planes)
        self._shard = Shard(tuple(planes), 0, 1)
        self.bytes = len(cache.planes) * TOKENS * HEADS * WIDTH * DTYPE.itemsize
        self._wire, self._other = torch.zeros(2, self.bytes, dtype=torch.uint8, device=device)
        self._ballast = torch.empty(4 * self.bytes, dtype=torch.uint8, device=device)
        self._runtime.synchronize()

    def copy(self) -> None:
        self._other.copy_(self._wire)
        self._kernels.fence().synchronize()  # as a pack ends

    def mover(self, operation: str, name: Any, frame_bytes: int) -> Callable[[], None]:
        wanted = Format(name, tuple(plane.dtype for plane in self._shard.planes), TOKENS)
        rest = tuple(Piece(index, 0, HEADS, 0, TOKENS) for index in range(len(self._shard.planes)))
        frames = []
        while rest:
            _, runs, _, rest = cut(self._shard, rest, wanted, [TOKENS] * len(self._shard.planes), frame_bytes)
            frames.append(runs)

        def move() -> None:
            for runs in frames:
                if getattr(self._kernels, operation)(runs, self._blocks, self._wire) is False:
                    raise RuntimeError("pack met a value that is not finite")

        return move

    def refill(self, name: str, frame_bytes: int) -> None:
        """Fresh values in the cache, and in the wire the last of their frames."""
        self._memory.normal_()
        self._runtime.synchronize()
        self.mover("pack", name, frame_bytes)()

    def device_seconds(self, work: Callable[[], None]) -> float:
        start, end = self._event(), self._event()
        with self._runtime.stream(getattr(self._kernels, "stream", None)):
            for _ in range(1 if self._event is HostEvent else 100):
                self._ballast.fill_(1)
            start.record()
            work()
            end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000


def wall_seconds(work: Callable[[], None]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main(repeats: int, layers: int) -> int:
    columns = [(name, operation) for name in ("c8", "none") for operation in ("pack", "unpack")]
    print(f"| layout | copy GB/s | {' | '.join(map(' '.join, columns))} |\n" + "|---" * 6 + "|")
    ratios = []
    for layout, block_size in (ASCEND if machine.chosen() == "ascend" else CUDA).items():
        bench = Bench(layout, block_size, layers)
        copy = min(bench.device_seconds(bench.copy) for _ in range(repeats))
        cells = [layout, f"{bench.bytes / copy / 1e9:.0f}"]
        for name, operation in columns:
            framed, whole = (bench.mover(operation, name, size) for size in (Slots().size, bench.bytes))
            bench.refill(name, Slots().size)
            wall = min(wall_seconds(framed) for _ in range(repeats))
            bench.refill(name, bench.bytes)
            ratios.append(copy / min(bench.device_seconds(whole) for _ in range(repeats)))
            cells.append(f"{ratios[-1]:.2f} ({bench.bytes / wall / 1e9:.1f} GB/s)")
        print(f"| {' | '.join(cells)} |")
    met = min(ratios) >= TARGET
    print(f"\nLowest ratio {min(ratios):.2f}, target at least {TARGET}: {'met' if met else 'MISSED'}")
    return 0 if met else 1
