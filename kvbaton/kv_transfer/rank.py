"""What a rank of either role has: its cache's kernels, a unified buffer and a transport."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kvbaton.kernels.wire import Kernels, Pages, Scales
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.node import M, Node
from kvbaton.kv_transfer.planes import Shard
from kvbaton.kv_transfer.sockets import Sockets
from kvbaton.kv_transfer.transport import Transport

POLL_SECONDS = 0.001  # neither Mooncake nor a device has a way to wake us


@dataclass(frozen=True)
class Cache:
    """One rank's cache. `pages` holds the memory of each of the shard's planes."""

    shard: Shard
    pages: Sequence[Pages]
    kernels: Kernels
    scales: Scales | None = None  # of its static planes, if it has any


class Rank(Node[M]):
    def __init__(self, machine: M, cache: Cache, slots: Slots, host: str, transport: str) -> None:
        self.cache = cache
        self._device = cache.pages[0].view.device
        self._select_device()
        self.transport = Transport(host, transport, slots, self._device)
        self.buffer = self.transport.buffer
        super().__init__(machine, Sockets(host))

    def prepare(self) -> None:
        self._select_device()

    def _select_device(self) -> None:
        """The choice is each thread's own, and Mooncake takes its device from the thread that calls it."""
        torch.get_device_module(self._device).set_device(self._device)
