"""Rows out of and into an NPU's paged cache.

Given a view with gaps, an operator may first copy all of it, and that is a whole layer's cache. So operators
are given only *aliases*: contiguous tensors over the same memory, with whatever lies in the gaps.

torch_npu's paged operators are the fast way, but take two caches of one dtype, and gather only whole heads in
ND. Planes of one batch are alike, so any two serve as "key" and "value". The rest moves row by row.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt
import torch
import torch_npu

from kvbaton.kernels.wire import Blocks, Pages

Upload = Callable[[npt.NDArray[np.integer]], torch.Tensor]
_BURST = 32  # bytes: the paged operators move multiples of this, and NZ's tiles are this wide
_TOKENS = 16  # engines give them only blocks of a multiple of this, so a convolution's 3 rows go row by row


class Memory:
    """One plane's aliases. Planes of one `kind` differ in nothing but their address."""

    def __init__(self, pages: Pages) -> None:
        view, width = pages.view, pages.width
        self.pages = pages
        # The paged operators' blocks. A hybrid model's own block is several of them.
        self.size = size = view.shape[3]
        # An axis of one element may have any stride.
        self._strides = [
            stride * (count > 1) for count, stride in zip(view.shape, view.stride(), strict=True)
        ]
        self.kind = (view.dtype, view.shape, *self._strides, pages.lines)
        block, head, token_tile, token, channel_tile, channel = self._strides
        span = 1 + sum((count - 1) * stride for count, stride in zip(view.shape, self._strides, strict=True))
        # A row is as many channels as lie together everywhere: a head in ND and HND, a tile in NZ.
        self._row = row = math.gcd(view.shape[5] if channel == 1 else 1, *self._strides[:5])
        self.rows = view.as_strided((span // row, row), (row, 1))
        channels = np.arange(0, width, row)
        self._columns = (channels // view.shape[5] * channel_tile + channels % view.shape[5] * channel) // row

        self.nd = self.norm = self.nz = None
        heads, page = view.shape[1], size * width
        paged = view.itemsize <= 2 and not row * view.itemsize % _BURST and span // width < 2**31
        if not paged or size % _TOKENS or span % page:
            return
        whole_pages = not (block % page or token_tile % page or head % page)
        if row == width:
            # With each head as a token of its own, ND and HND are the same, and any heads can be written.
            self.norm = self.rows.view(-1, size, 1, width)
            if (
                token == heads * width
                and head in (0, width)
                and not math.gcd(block, token_tile) % (heads * page)
            ):
                self.nd = self.rows.view(-1, size, heads, width)
        elif (token, channel_tile) == (row, size * row) and row * view.itemsize == _BURST and whole_pages:
            self.nz = self.rows.view(-1, width // row, size, row)

    def pages_of(self, blocks: Blocks) -> npt.NDArray[np.int32]:
        """A block table as `nd` numbers its blocks."""
        assert self.nd is not None
        offsets = blocks[:, None] * self._strides[0] + np.arange(self.pages.view.shape[2]) * self._strides[2]
        return np.asarray(offsets.ravel() // self.nd[0].numel(), dtype=np.int32)

    def slots(self, blocks: Blocks, heads: range, tokens: range) -> npt.NDArray[np.int32]:
        """Of each token's each head, as `norm` or `nz` numbers them."""
        offsets = self._offsets(blocks, heads, tokens)
        if self.nz is None:
            return (offsets // self._row).astype(np.int32)
        page, within = np.divmod(offsets, self.size * self.pages.width)
        return np.asarray(page * self.size + within // self._row, dtype=np.int32)

    def indices(self, blocks: Blocks, heads: range, tokens: range, upload: Upload) -> torch.Tensor:
        """Into `rows`, in the order [token, head, channel]."""
        firsts = upload(self._offsets(blocks, heads, tokens) // self._row)
        return firsts if len(self._columns) == 1 else (firsts[:, None] + upload(self._columns)).flatten()

    def _offsets(self, blocks: Blocks, heads: range, tokens: range) -> npt.NDArray[np.int64]:
        block, head, token_tile, token = self._strides[:4]
        index, row = np.divmod(np.arange(tokens.start, tokens.stop), self.pages.block_size)
        tile, row = np.divmod(row, self.pages.view.shape[3])
        firsts = blocks[index].astype(np.int64) * block + tile * token_tile + row * token
        return np.asarray(firsts[:, None] + np.arange(heads.start, heads.stop) * head).ravel()


def gather(
    planes: Sequence[Memory], blocks: Blocks, heads: range, tokens: range, upload: Upload
) -> torch.Tensor:
    """[plane, token, head, channel]"""
    first, view, size = planes[0], planes[0].pages.view, planes[0].size
    paired = len(planes) // 2 * 2 if first.nd is not None and len(heads) == view.shape[1] else 0
    skipped = tokens.start % size if paired else 0  # the operator starts at a block's first token
    tokens = range(tokens.start - skipped, tokens.stop)
    rows = view.new_empty(len(planes), len(tokens), len(heads), first.pages.width)
    if paired:
        table = upload(first.pages_of(blocks)[None, tokens.start // size : -(-tokens.stop // size)])
        lengths, starts = (upload(np.array([value], dtype=np.int32)) for value in (len(tokens), 0))
        for at in range(0, paired, 2):
            torch_npu.npu_gather_pa_kv_cache(
                planes[at].nd,
                planes[at + 1].nd,
                table,
                lengths,
                seq_offset=starts,
                key=rows[at],
                value=rows[at + 1],
            )
    if paired < len(planes):
        indices = first.indices(blocks, heads, tokens, upload)
        for plane, target in zip(planes[paired:], rows[paired:], strict=True):
            torch.index_select(plane.rows, 0, indices, out=target.view(len(indices), -1))
    return rows[:, skipped:]


def scatter(
    planes: Sequence[Memory], rows: torch.Tensor, blocks: Blocks, heads: range, tokens: range, upload: Upload
) -> None:
    """`rows` is [plane, token, head, channel], and contiguous within a plane."""
    first, rows = planes[0], rows.flatten(1, 2).unsqueeze(2)
    caches = [plane.norm if plane.nz is None else plane.nz for plane in planes]
    paired = 0 if caches[0] is None else len(planes) // 2 * 2
    if paired:
        slots = upload(first.slots(blocks, heads, tokens))
        for at in range(0, paired, 2):
            torch_npu.npu_scatter_pa_kv_cache(
                key=rows[at],
                value=rows[at + 1],
                key_cache=caches[at],
                value_cache=caches[at + 1],
                slot_mapping=slots,
                cache_mode="Norm" if first.nz is None else "PA_NZ",
            )
    if paired < len(planes):
        indices = first.indices(blocks, heads, tokens, upload).view(-1, 1)
        for plane, source in zip(planes[paired:], rows[paired:], strict=True):
            torch_npu.npu_scatter_nd_update_(plane.rows, indices, source.view(len(indices), -1))
