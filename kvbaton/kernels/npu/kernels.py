"""Packing and unpacking a frame, a batch at a time. The launches do not grow with the number of tokens."""

from collections.abc import Sequence

import torch

from kvbaton.kernels.device import DeviceKernels, Inverses
from kvbaton.kernels.npu import tiles
from kvbaton.kernels.npu.batches import Batch, batches, segments
from kvbaton.kernels.npu.memory import Memory, gather, scatter
from kvbaton.kernels.wire import DTYPES, GROUP, INT8, Blocks, Encoding, Pages, Run

# A frame bounds what other runs hold on the device, but a failed load clears its whole prompt.
_ZERO_TOKENS = 4096


class NpuKernels(DeviceKernels):
    name = "npu"

    def __init__(self, planes: Sequence[Pages]) -> None:
        super().__init__(planes, torch.get_device_module("npu"))
        self._memories = [Memory(pages) for pages in planes]
        self._kinds = [memory.kind for memory in self._memories]

    def _pack(self, runs: list[Run], blocks: Blocks, wire: torch.Tensor, inverses: Inverses) -> torch.Tensor:
        kinds = [
            (kind, one is not None and one.dtype) for kind, one in zip(self._kinds, inverses, strict=True)
        ]
        status = torch.zeros(2, dtype=torch.int64, device=self._device)
        for batch in batches(runs, kinds):
            self._pack_batch(batch, blocks, wire, inverses, status)
        return status

    def _pack_batch(
        self, batch: Batch, blocks: Blocks, wire: torch.Tensor, inverses: Inverses, status: torch.Tensor
    ) -> None:
        parts, lines, first = self._segments(batch), self._planes[batch.planes[0]].lines, batch.runs[0]
        read = range(min(part.extent_start for part in parts), max(part.extent_stop for part in parts))
        heads = range(first.head, first.head + first.heads)
        rows = gather([self._memories[plane] for plane in batch.planes], blocks, heads, read, self._upload)
        dtype = DTYPES[first.dtype]
        if rows.is_floating_point():
            status[0].add_(~(rows if first.dtype == INT8 else rows.to(dtype)).isfinite().all())
        for part in parts:
            target = self._tiles(batch, part, wire)
            some = rows[:, part.extent_start - read.start : part.extent_stop - read.start]
            some = some.view(*target.shape[:2], -1, *some.shape[2:])
            if part.encoding == Encoding.C8:
                sent = slice(part.start - part.extent_start, part.stop - part.extent_start)
                target.copy_(tiles.encode_c8(some, sent, lines))
                continue
            if part.encoding == Encoding.STATIC:
                stacked = torch.stack([one for plane in batch.planes if (one := inverses[plane]) is not None])
                some, clipped = tiles.quantize(some, stacked[:, heads.start : heads.stop])
                status[1].add_(clipped)
            target.copy_(tiles.encode_raw(some.to(dtype), lines))

    def _unpack(self, runs: list[Run], blocks: Blocks, wire: torch.Tensor) -> None:
        for batch in batches(runs, self._kinds):
            first, pages = batch.runs[0], self._planes[batch.planes[0]]
            planes = [self._memories[plane] for plane in batch.planes]
            heads, tokens = (
                range(first.head, first.head + first.heads),
                range(first.start, batch.runs[-1].stop),
            )
            if first.encoding != Encoding.ZERO:
                scatter(planes, self._decode(batch, wire), blocks, heads, tokens, self._upload)
                continue
            for at in range(0, len(tokens), _ZERO_TOKENS):
                some = tokens[at : at + _ZERO_TOKENS]
                zeros = pages.view.new_zeros(len(some), len(heads), pages.width)
                scatter(planes, zeros.expand(len(planes), *zeros.shape), blocks, heads, some, self._upload)

    def _decode(self, batch: Batch, wire: torch.Tensor) -> torch.Tensor:
        first, pages = batch.runs[0], self._planes[batch.planes[0]]
        rows = pages.view.new_empty(
            len(batch.planes), batch.runs[-1].stop - first.start, first.heads, pages.width
        )
        for part in self._segments(batch):
            source = self._tiles(batch, part, wire)
            target = rows[:, part.start - first.start : part.stop - first.start]
            target = target.view(*source.shape[:2], -1, *target.shape[2:])
            decode = tiles.decode_c8 if part.encoding == Encoding.C8 else tiles.decode_raw
            target.copy_(decode(source, rows.dtype, target.shape[2], pages.width, pages.lines))
        return rows

    def _segments(self, batch: Batch) -> list[Run]:
        pages = self._planes[batch.planes[0]]
        return [part for run in batch.runs for part in segments(run, pages.lines, pages.width)]

    def _tiles(self, batch: Batch, part: Run, wire: torch.Tensor) -> torch.Tensor:
        """A segment's bytes in all of its batch's planes, as [plane, group, head, byte]."""
        groups = max(1, (part.stop - part.start) // GROUP)
        size = self._bytes(part) // (groups * part.heads)
        shape = (len(batch.planes), groups, part.heads, size)
        return wire[part.offset :].as_strided(shape, (batch.spacing, part.heads * size, size, 1))
