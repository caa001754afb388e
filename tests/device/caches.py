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
    "nd-cut-blocks": "lbkpthc",
    "nz": "lpbhntc",
    "nz-paged": "lbphntc",
    "nz-cut-blocks": "lbkphntc",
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


def hybrid(conv_order, state_dtype, heads, width, cuts):
    """K and V, then a convolution's Q, K and V and a state, which overlay them page for page.

    A page of attention is `cuts` blocks of 16 tokens. Its planes own the first two of `blocks`.
    """
    sizes = [5 * 3 * heads * width * 2, heads * width * width * state_dtype.itemsize]  # with 2 drafts
    needed = 2 * 16 * heads * width * 2
    storage = torch.full(
        (5, cuts, max(1, -(-sum(sizes) // (cuts * needed))) * needed), 0xFF, dtype=torch.uint8
    )
    both = storage[..., :needed].view(torch.bfloat16).unflatten(2, (2, 16, heads, 1, width))
    planes = [Pages(both[:, :, lines].permute(0, 3, 1, 2, 4, 5), lines) for lines in Lines]
    conv, state = storage.flatten(1)[:, : sum(sizes)].split(sizes, dim=1)
    conv = conv.view(torch.bfloat16)
    conv = conv.unflatten(1, (5, -1)) if conv_order == "SD" else conv.unflatten(1, (-1, 5)).transpose(1, 2)
    parts = [part.transpose(1, 2) for part in conv[:, :3].unflatten(2, (3, heads, width)).unbind(2)]
    parts.append(state.view(state_dtype).unflatten(1, (heads, width, width)))
    planes += [Pages(part[:, :, None, :, None], Lines.TOKEN) for part in parts]
    return Cache(storage, planes, np.roll([4, 1, 3], cuts))


class Twins:
    """Copies on a device of the whole memory under some tensors of the host's."""

    def __init__(self, device):
        self._device = device
        self._pairs = {}

    def of(self, tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._pairs:
            whole = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
            self._pairs[storage.data_ptr()] = (whole, whole.to(self._device, copy=True))
        twin = self._pairs[storage.data_ptr()][1].view(tensor.dtype)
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
