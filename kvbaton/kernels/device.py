"""What the kernels of every accelerator share: their checks, their stream, and wires in host memory."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import numpy.typing as npt
import torch

from kvbaton.kernels.bounds import check_runs, geometry
from kvbaton.kernels.wire import Blocks, Encoding, Fence, Pages, Run, Scales, run_bytes

ALIGNMENT = 64  # of each run's bytes. A device faults on a value that lies across its own size.

Inverses = Sequence[torch.Tensor | None]  # `Scales.inverses`, on the device


class DeviceKernels(ABC):
    """Frames move on a stream of their own, so they neither wait for the engine's steps nor delay them.

    `runtime` is the device's module, such as `torch.cuda`. A frame makes the host wait once, at its end.
    """

    name: str

    def __init__(self, planes: Sequence[Pages], runtime: Any) -> None:
        self.clipped = 0
        self._planes = tuple(planes)
        self._geometry = [geometry(pages) for pages in planes]
        self._device = planes[0].view.device
        self._runtime = runtime
        self._inverses = WeakKeyDictionary[Scales, Inverses]()
        runtime.set_device(self._device)
        self.stream = runtime.Stream()

    def fence(self) -> Fence:
        event = self._runtime.Event()
        event.record()
        return cast(Fence, event)

    def pack(
        self, runs: Sequence[Run], blocks: Blocks, wire: torch.Tensor, scales: Scales | None = None
    ) -> bool:
        runs = [run for run in self._checked(runs, blocks, wire, True, scales) if self._bytes(run)]
        if not runs:
            return True
        with self._on_stream():
            near = self._near(wire, runs)
            status = self._pack(runs, blocks, near, self._on_device(scales))
            if near is not wire:
                for span in self._spans(runs):
                    wire[span].copy_(near[span], non_blocking=True)
            result = self._host(status.shape, status.dtype).copy_(status, non_blocking=True)
        not_finite, clipped = result.tolist()
        self.clipped += clipped
        return not not_finite

    def unpack(self, runs: Sequence[Run], blocks: Blocks, wire: torch.Tensor) -> None:
        runs = self._checked(runs, blocks, wire, False, None)
        if not runs:
            return
        with self._on_stream():
            near = self._near(wire, runs)
            if near is not wire:
                for span in self._spans(runs):
                    near[span].copy_(wire[span], non_blocking=True)
            self._unpack(runs, blocks, near)

    @abstractmethod
    def _pack(self, runs: list[Run], blocks: Blocks, wire: torch.Tensor, inverses: Inverses) -> torch.Tensor:
        """Queue the work. Gives two integers on the device: not 0 if a value is not finite, and `clipped`."""

    @abstractmethod
    def _unpack(self, runs: list[Run], blocks: Blocks, wire: torch.Tensor) -> None:
        """Queue the work. As for `_pack`, the runs are sound and not empty, and the wire is on the device."""

    def _upload(self, values: npt.NDArray[np.integer]) -> torch.Tensor:
        source = torch.from_numpy(values)
        return self._host(source.shape, source.dtype).copy_(source).to(self._device, non_blocking=True)

    def _host(self, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        """Pinned, or a copy would make the host wait."""
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._device.type != "cpu")

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        self._runtime.set_device(self._device)  # each thread starts on device 0, or on none
        # A cache that was made in inference mode can be written only in it.
        with self._runtime.stream(self.stream), torch.inference_mode():
            try:
                yield
            finally:
                self.fence().synchronize()

    def _checked(
        self, runs: Sequence[Run], blocks: Blocks, wire: torch.Tensor, packing: bool, scales: Scales | None
    ) -> list[Run]:
        # Python walks a list several times faster than an array.
        check_runs(self._geometry, runs, cast(Blocks, blocks.tolist()), wire, packing=packing, scales=scales)
        runs = [run for run in runs if run.heads and run.start < run.stop]
        for run in runs:
            if run.offset % ALIGNMENT and run.encoding != Encoding.ZERO:
                raise ValueError(f"refused {run}: its offset is not a multiple of {ALIGNMENT}")
        return runs

    def _on_device(self, scales: Scales | None) -> Inverses:
        if scales is None:
            return (None,) * len(self._planes)
        if scales not in self._inverses:
            self._inverses[scales] = [
                None if inverse is None else inverse.contiguous().to(self._device, copy=True)
                for inverse in scales.inverses
            ]
        return self._inverses[scales]

    def _near(self, wire: torch.Tensor, runs: list[Run]) -> torch.Tensor:
        """`wire`, or a stand-in on the device. A kernel that crossed PCIe itself would hold the cores."""
        if wire.device == self._device and not wire.data_ptr() % ALIGNMENT:
            return wire
        size = max((span.stop for span in self._spans(runs)), default=0)
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def _spans(self, runs: list[Run]) -> list[slice]:
        """The runs' bytes, joined across their padding: for a frame, one span."""
        spans: list[slice] = []
        for start, size in sorted((run.offset, size) for run in runs if (size := self._bytes(run))):
            if spans and start - spans[-1].stop < ALIGNMENT:
                spans[-1] = slice(spans[-1].start, max(spans[-1].stop, start + size))
            else:
                spans.append(slice(start, start + size))
        return spans

    def _bytes(self, run: Run) -> int:
        plane = self._geometry[run.plane]
        return run_bytes(run, self._planes[run.plane].lines, plane.width)
