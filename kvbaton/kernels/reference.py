"""The kernels in plain torch: the definition that every tuned version matches bit for bit."""

from collections.abc import Iterator, Sequence

import torch

from kvbaton.kernels.bounds import check_runs, geometry
from kvbaton.kernels.wire import (
    DTYPES,
    GROUP,
    MIN_SCALE,
    STEP,
    Blocks,
    Encoding,
    Fence,
    Lines,
    Pages,
    Run,
    Scales,
    run_bytes,
)


class ReferenceKernels:
    name = "torch"

    def __init__(self, planes: Sequence[Pages]) -> None:
        self._planes = tuple(planes)
        self._geometry = [geometry(pages) for pages in planes]
        self.clipped = 0

    def fence(self) -> Fence:
        return torch.cpu.Event()

    def pack(
        self, runs: Sequence[Run], blocks: Blocks, wire: torch.Tensor, scales: Scales | None = None
    ) -> bool:
        check_runs(self._geometry, runs, blocks, wire, packing=True, scales=scales)
        for run in runs:
            pages = self._planes[run.plane]
            for group, tiles in _groups(pages, run, wire):
                if run.encoding == Encoding.STATIC:
                    encoded = self._encode_static(pages, group, blocks, _inverse(scales, run))
                else:
                    encoded = _encode(pages, group, blocks)
                if encoded is None:
                    return False
                tiles.copy_(encoded)
        return True

    def unpack(self, runs: Sequence[Run], blocks: Blocks, wire: torch.Tensor) -> None:
        check_runs(self._geometry, runs, blocks, wire, packing=False)
        for run in runs:
            pages = self._planes[run.plane]
            heads = pages.view[:, run.head : run.head + run.heads]
            if run.encoding == Encoding.ZERO and run.start < run.stop:
                heads[_index(pages, blocks, run.start, run.stop)] = 0
            for group, tiles in _groups(pages, run, wire):
                rows = _decode(pages, group, tiles, heads.dtype)
                heads[_index(pages, blocks, group.start, group.stop)] = torch.unflatten(
                    rows, 2, heads.shape[4:]
                )

    def _encode_static(
        self, pages: Pages, group: Run, blocks: Blocks, inverse: torch.Tensor
    ) -> torch.Tensor | None:
        rows = read_rows(pages, blocks, group.head, group.heads, group.start, group.stop)
        if not rows.isfinite().all():
            return None
        quantized = quantize(rows, inverse)
        self.clipped += int((quantized != _steps(rows, inverse)).sum())
        return _bytes(as_lines(quantized, pages.lines))


def quantize(values: torch.Tensor, inverse: torch.Tensor) -> torch.Tensor:
    """Int8 under static scales. As on Ascend, the product is rounded to `inverse`'s dtype before it is to
    a whole number: float32 throughout would be off by one for a tenth of a bfloat16 model's values."""
    return _steps(values, inverse).clamp(-128, 127).to(torch.int8)


def as_lines(rows: torch.Tensor, lines: Lines) -> torch.Tensor:
    """[token, head, channel] as [head, line, value]."""
    return rows.permute(1, 2, 0) if lines == Lines.CHANNEL else rows.permute(1, 0, 2)


def read_rows(pages: Pages, blocks: Blocks, head: int, heads: int, start: int, stop: int) -> torch.Tensor:
    """A copy on the host of tokens [start, stop), as [token, head, channel] in the cache's dtype."""
    first, skipped = divmod(start, pages.block_size)
    # Block by block, since to index a view with gaps an NPU may first copy all of it.
    used = blocks[first : -(-stop // pages.block_size)].tolist()
    held = [pages.view[block, head : head + heads].cpu() for block in used]
    rows = (
        torch.cat(held, dim=1)
        if held
        else pages.view.new_empty(heads, 0, *pages.view.shape[3:], device="cpu")
    )
    return rows.flatten(3).flatten(1, 2).transpose(0, 1)[skipped : skipped + stop - start]


def squared_error(
    planes: Sequence[Pages],
    runs: Sequence[Run],
    blocks: Blocks,
    wire: torch.Tensor,
    scales: Scales | None = None,
) -> tuple[float, float]:
    """The sum of squared errors that the receiver of a packed `wire` gets, and the sum of squared values."""
    error = total = 0.0
    for run in runs:
        pages = planes[run.plane]
        if not pages.view.is_floating_point():
            continue  # bytes that travel as they are, and whose size says nothing of the values
        for group, tiles in _groups(pages, run, wire):
            rows = read_rows(pages, blocks, run.head, run.heads, group.start, group.stop).double()
            received = _decode(pages, group, tiles.cpu(), DTYPES[run.dtype])
            if run.encoding == Encoding.STATIC:
                received = received / _inverse(scales, run).double()
            error += float((received - rows).square().sum())
            total += float(rows.square().sum())
    return error, total


def _steps(values: torch.Tensor, inverse: torch.Tensor) -> torch.Tensor:
    return (values.to(inverse.dtype) * inverse).round()


def _inverse(scales: Scales | None, run: Run) -> torch.Tensor:
    inverse = scales.inverses[run.plane] if scales else None
    assert inverse is not None
    return inverse[run.head : run.head + run.heads]


def _index(
    pages: Pages, blocks: Blocks, start: int, stop: int
) -> tuple[torch.Tensor, slice, torch.Tensor, torch.Tensor]:
    tokens = torch.arange(start, stop)
    row, tile = tokens % pages.block_size, pages.view.shape[3]
    block = torch.as_tensor(blocks[(tokens // pages.block_size).numpy()])
    return block, slice(None), row // tile, row % tile


def _groups(pages: Pages, run: Run, wire: torch.Tensor) -> Iterator[tuple[Run, torch.Tensor]]:
    """The run cut at group boundaries, each part with its tiles in `wire` as [head, byte]."""
    if not run_bytes(run, pages.lines, pages.width):
        return
    offset = run.offset
    for first in range(run.start - run.start % GROUP, run.stop, GROUP):
        group = run._replace(
            start=max(run.start, first),
            stop=min(run.stop, first + GROUP),
            extent_start=max(run.extent_start, first),
            extent_stop=min(run.extent_stop, first + GROUP),
        )
        size = run_bytes(group, pages.lines, pages.width)
        yield group, wire[offset : offset + size].view(run.heads, -1)
        offset += size


def _encode(pages: Pages, group: Run, blocks: Blocks) -> torch.Tensor | None:
    """One group's tiles as [head, byte], or None if the receiver could not hold a value."""
    by_channel = pages.lines == Lines.CHANNEL
    first, last = group.start, group.stop
    if by_channel and group.encoding == Encoding.C8:
        first, last = group.extent_start, group.extent_stop
    rows = read_rows(pages, blocks, group.head, group.heads, first, last)
    lines = as_lines(rows, pages.lines)
    rounded = lines.to(DTYPES[group.dtype])
    if not rounded.isfinite().all():
        return None
    if group.encoding == Encoding.RAW:
        return _bytes(rounded)

    lines = lines.float()
    if by_channel:
        low, high = lines.amin(2, keepdim=True), lines.amax(2, keepdim=True)
        # Halving first cannot overflow. Adding zero hides which of -0 and +0 the reductions chose.
        offset = low * 0.5 + high * 0.5 + 0.0
        scale = (torch.maximum(high - offset, offset - low) * STEP).clamp(min=MIN_SCALE)
        header = [scale, offset]
        lines = lines[:, :, group.start - first : group.stop - first] - offset
    else:
        scale = (lines.abs().amax(2, keepdim=True) * STEP).clamp(min=MIN_SCALE)
        header = [scale]
    quantized = (lines * scale.reciprocal()).round().to(torch.int8)
    return torch.cat([_bytes(part) for part in (*header, quantized)], dim=1)


def _decode(pages: Pages, group: Run, tiles: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """One group's tiles as [token, head, channel] in `dtype`."""
    by_channel = pages.lines == Lines.CHANNEL
    count = pages.width if by_channel else group.stop - group.start
    if group.encoding != Encoding.C8:
        lines = _values(tiles, dtype, count)
    else:
        header = (8 if by_channel else 4) * count
        lines = _values(tiles[:, header:], torch.int8, count) * _values(
            tiles[:, : 4 * count], torch.float32, count
        )
        if by_channel:
            lines += _values(tiles[:, 4 * count : header], torch.float32, count)
        # Rounding can carry a value next to the dtype's largest just past it.
        lines = lines.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
    return lines.permute(2, 0, 1) if by_channel else lines.permute(1, 0, 2)


def _bytes(lines: torch.Tensor) -> torch.Tensor:
    return lines.flatten().contiguous().view(torch.uint8).view(len(lines), -1)


def _values(tiles: torch.Tensor, dtype: torch.dtype, count: int) -> torch.Tensor:
    """[head, byte] as [head, line, value]. The copy aligns the bytes, wherever the wire starts."""
    return tiles.flatten().clone().view(dtype).view(len(tiles), count, -1)
