"""One rank's cache of hidden states: the proof of its layout, and the copy of a prompt's rows to the host."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from kvbaton.errors import KvbatonError
from kvbaton.kernels.wire import Blocks

# The most that a copy takes of the device's memory, nearly all of which vLLM has given to its caches.
_SLICE_BYTES = 8 << 20


class States:
    def __init__(self, cache: torch.Tensor, block_size: int) -> None:
        """`cache` is [block, token, layer, channel]. Its blocks may be parts of the scheduler's."""
        self._cache, self._block_size = cache, block_size
        self.device = cache.device

    def read(self, blocks: Blocks, tokens: int) -> torch.Tensor:
        """[token, layer, channel], on the host. The work goes on the calling thread's stream."""
        slots = _slots(torch.tensor(blocks), self._block_size)[:tokens]
        if len(slots) < tokens:
            raise ValueError(f"{len(blocks)} blocks of {self._block_size} cannot hold {tokens} tokens")
        rows = torch.empty(tokens, *self._cache.shape[2:], dtype=self._cache.dtype, device="cpu")
        size, step = self._cache.shape[1], max(1, _SLICE_BYTES // rows[0].nbytes)
        for part, where in zip(
            torch.split(rows, step), torch.split(slots.to(self.device), step), strict=True
        ):
            part.copy_(self._cache[where // size, where % size])
        return rows


def prove(
    cache: torch.Tensor,
    block_size: int,
    shape: tuple[int, int],
    write: Callable[[torch.Tensor, torch.Tensor], None],
) -> States:
    """Releases differ in whether tokens or layers come first, and where they are as many the shape is silent.

    `shape` is one token's, and `write(rows, slots)` the forward pass's own. For start-up only, as it
    overwrites two blocks and leaves them zero.
    """
    views = [view for view in (cache.transpose(1, 2), cache) if tuple(view.shape[2:]) == shape]
    if views:
        last = len(cache) * views[0].shape[1] // block_size - 1
        blocks = torch.tensor(sorted({1, last}, reverse=True))
        slots = _slots(blocks, block_size).to(cache.device)
        markers = torch.randn(len(slots), *shape, generator=torch.Generator().manual_seed(0)).to(cache.dtype)
        with torch.inference_mode():
            write(markers.to(cache.device), slots)
            candidates = [States(view, block_size) for view in views]
            right = [each for each in candidates if each.read(blocks.numpy(), len(slots)).equal(markers)]
            write(torch.zeros_like(markers, device=cache.device), slots)
        if right:
            return right[0]
    raise KvbatonError(
        f"the cache of hidden states, of shape {tuple(cache.shape)}, does not have a layout that kvbaton "
        "knows: use the vLLM version that kvbaton pins"
    )


def check_private(name: str, caches: Mapping[str, Any], blocks: int) -> None:
    """Groups may share memory page by page, since a block has one owner. Any other overlap spoils both."""
    ours = _pages(caches[name], blocks)
    for other, cache in caches.items():
        for tensor in () if other == name else _tensors(cache):
            if tensor.device == caches[name].device and ours.spoils(_pages(tensor, blocks)):
                raise KvbatonError(
                    f"the cache of hidden states overlays that of {other}, so each would spoil the other: "
                    "use the vLLM version that kvbaton pins, and leave VLLM_KV_CACHE_LAYOUT unset"
                )


class _Pages(NamedTuple):
    """Where a cache's blocks lie, in bytes."""

    start: int
    size: int  # of one, from its first byte to its last
    stride: int
    blocks: int

    @property
    def stop(self) -> int:
        return self.start + (self.blocks - 1) * self.stride + self.size

    def spoils(self, other: "_Pages") -> bool:
        if self.stop <= other.start or other.stop <= self.start:
            return False
        page = max(self.start + self.size, other.start + other.size) - min(self.start, other.start)
        return self.stride != other.stride or page > self.stride


def _pages(tensor: torch.Tensor, blocks: int) -> _Pages:
    """A block of the scheduler's may be several of the tensor's."""
    parts = max(1, len(tensor) // blocks)
    shape = (parts, *tensor.shape[1:])
    last = sum((count - 1) * stride for count, stride in zip(shape, tensor.stride(), strict=True))
    size = tensor.element_size()
    return _Pages(tensor.data_ptr(), (last + 1) * size, parts * tensor.stride(0) * size, len(tensor) // parts)


def _tensors(cache: Any) -> Iterator[torch.Tensor]:
    if isinstance(cache, tuple | list):
        for part in cache:
            yield from _tensors(part)
    elif isinstance(cache, torch.Tensor) and cache.numel():
        yield cache


def _slots(blocks: torch.Tensor, block_size: int) -> torch.Tensor:
    return (blocks[:, None] * block_size + torch.arange(block_size)).flatten()
