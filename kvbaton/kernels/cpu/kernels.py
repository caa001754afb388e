"""The Python side of the CPU kernels: one compiled call for each frame."""

import itertools
import struct
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch

from kvbaton.kernels.bounds import check_scales, check_wire, geometry, refusal
from kvbaton.kernels.cpu import compiled, frames
from kvbaton.kernels.cpu.planes import PlaneTable
from kvbaton.kernels.cpu.static import InverseTable
from kvbaton.kernels.wire import Blocks, Fence, Pages, Run, Scales


class CpuKernels:
    name = "numba"

    def __init__(self, planes: Sequence[Pages]) -> None:
        self._planes = PlaneTable(planes)
        self._widest = max((pages.width for pages in planes), default=0)
        self._scratch = torch.zeros(frames.scratch_bytes(self._widest), dtype=torch.uint8, device="cpu")
        self._transfer = compiled.load()
        self._geometry = [geometry(pages) for pages in planes]
        self._unscaled = Scales((None,) * len(planes))
        self._inverses = WeakKeyDictionary[Scales, InverseTable]()
        self._clipped = np.zeros(1, np.int64)

    @property
    def clipped(self) -> int:
        return int(self._clipped[0])

    def fence(self) -> Fence:
        return torch.cpu.Event()

    def pack(
        self, runs: Sequence[Run], blocks: Blocks, wire: torch.Tensor, scales: Scales | None = None
    ) -> bool:
        return self._call(runs, blocks, wire, scales or self._unscaled, packing=True) == frames.DONE

    def unpack(self, runs: Sequence[Run], blocks: Blocks, wire: torch.Tensor) -> None:
        self._call(runs, blocks, wire, self._unscaled, packing=False)

    def _call(
        self, runs: Sequence[Run], blocks: Blocks, wire: torch.Tensor, scales: Scales, *, packing: bool
    ) -> int:
        check_wire(wire)
        if scales not in self._inverses:
            check_scales(self._geometry, scales)
            self._inverses[scales] = InverseTable(scales)
        if not wire.is_cpu:
            raise ValueError(f"the CPU kernels cannot reach a wire on {wire.device}")
        try:
            fields = struct.pack(f"{len(runs) * len(Run._fields)}q", *itertools.chain.from_iterable(runs))
        except struct.error as error:
            raise ValueError(f"refused a run whose fields are not 64-bit integers: {error}") from None
        table, planes = np.frombuffer(fields, np.int64), self._planes.records
        blocks = np.ascontiguousarray(blocks, np.int64)
        result: int = self._transfer(
            packing,
            *(planes.ctypes.data, len(planes)),
            *(table.ctypes.data, len(runs)),
            *(blocks.ctypes.data, blocks.size),
            *(wire.data_ptr(), wire.numel()),
            *(self._scratch.data_ptr(), self._widest),
            *(self._inverses[scales].records.ctypes.data, self._clipped.ctypes.data),
        )
        if result > 0:
            index, fault = divmod(result, frames.FAULT_CODES)
            raise refusal(runs[index], fault)
        return result
