"""Caches as accelerators' engines lay them out, and a way to run a device's kernels on the host's tensors."""

import numpy as np
import torch

from kvbaton.kernels.wire import Lines, Pages
from tests.kernels.caches import Cache

# The axes from outermost to innermost: layer, plane (K or V), block, head, token, and channel. `k` is one of
# the smaller blocks into which a backend cuts a block, and `n` one of NZ's tiles.
LAYOUTS = {
    "cuda-nhd": "lbthpc",
    "cuda-hnd": "lbhtpc",
    "cuda-blocks-first": "blhtpc",
    "cuda-cut-blocks": "lbkhtpc",
    "nd": "lpbthc",
    "nd-paged": "lbpthc",
    "hnd-paged": "lbphtc",
    "nz": "lpbhntc",
    "nz-paged": "lbphntc",
}


def empty(layout, dtype, layers, tokens, heads, width, block_size=128, seed=0):
    """Planes K and V for each layer, in one tensor that is poisoned and has spare blocks."""
    order, count = LAYOUTS[layout], -(-tokens // block_size)
    cuts, tile = 2 if "k" in order else 1, 32 // dtype.itemsize if "n" in order else width
    sizes = dict(
        zip(
            "lpbhktnc",
            (layers, 2, count + 2, heads, cuts, block_size // cuts, width // tile, tile),
            strict=True,
        )
    )
    order = "".join(axis for axis in "kn" if axis not in order) + order
    storage = torch.full(
        [sizes[axis] for axis in order], torch.nan if dtype.is_floating_point else 99, dtype=dtype
    )
    views = storage.permute(*map(order.index, sizes))
    planes = [Pages(layer[lines], lines) for layer in views for lines in Lines]
    return Cache(storage, planes, np.random.default_rng(seed).permutation(count + 2)[:count])


def holding(layout, rows, block_size=128):
    """`rows` is [plane, token, head, channel]."""
    cache = empty(layout, rows.dtype, len(rows) // 2, *rows.shape[1:], block_size, seed=1)
    for plane, values in enumerate(rows):
        cache.write(plane, 0, values)
    return cache


class Twins:
    """Copies on a device of the whole memory under some tensors of the host's."""

    def __init__(self, device):
        self._device = device
        self._pairs = {}

    def of(self, tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._pairs:
            whole = tensor.new_empty(0).set_(storage)
            self._pairs[storage.data_ptr()] = (whole, whole.to(self._device, copy=True))
        twin = self._pairs[storage.data_ptr()][1]
        return twin.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def upload(self):
        for whole, twin in self._pairs.values():
            twin.copy_(whole)

    def download(self):
        for whole, twin in self._pairs.values():
            whole.copy_(twin)


class Mirrored:
    """A device's kernels, for tests that keep their caches and wires on the host."""

    def __init__(self, kind, device, planes):
        self._device, self._caches = device, Twins(device)
        self._kernels = kind([Pages(self._caches.of(pages.view), pages.lines) for pages in planes])

    @property
    def clipped(self):
        return self._kernels.clipped

    def pack(self, runs, blocks, wire, scales=None):
        return self._call(self._kernels.pack, runs, blocks, wire, scales)

    def unpack(self, runs, blocks, wire):
        self._call(self._kernels.unpack, runs, blocks, wire)

    def _call(self, kernel, runs, blocks, wire, *rest):
        wires = Twins(self._device)
        near = wires.of(wire)
        self._caches.upload()
        self._kernels.fence().synchronize()
        try:
            return kernel(runs, blocks, near, *rest)
        finally:
            wires.download()
            self._caches.download()
