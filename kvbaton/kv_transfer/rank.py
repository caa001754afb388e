"""What a rank of either role has: its cache's kernels, a unified buffer and a transport."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from kvbaton.kernels.wire import Blocks, Kernels, Pages, Run, Scales
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.groups import Tables
from kvbaton.kv_transfer.node import M, Node
from kvbaton.kv_transfer.planes import Shard
from kvbaton.kv_transfer.sockets import Sockets
from kvbaton.kv_transfer.transport import Transport

POLL_SECONDS = 0.001  # neither Mooncake nor a device has a way to wake us


@dataclass(frozen=True)
class Cache:
    """One rank's cache. `pages` holds the memory of each plane that the shard holds."""

    shard: Shard
    pages: Sequence[Pages]
    kernels: Kernels
    scales: Scales | None = None  # of its static planes, if it has any

    def by_table(self, runs: Sequence[Run], tables: Tables) -> Iterator[tuple[list[Run], Blocks]]:
        """As the kernels take them: the runs of each cache group, with that group's block table."""
        planes, first = self.shard.planes, self.shard.held.start
        groups: dict[int, list[Run]] = {}
        for run in runs:
            groups.setdefault(planes[first + run.plane].group, []).append(run)
        return ((some, tables[group]) for group, some in groups.items())

    def pack(self, runs: Sequence[Run], tables: Tables, wire: torch.Tensor, scales: Scales | None) -> bool:
        return all(self.kernels.pack(*some, wire, scales) for some in self.by_table(runs, tables))

    def unpack(self, runs: Sequence[Run], tables: Tables, wire: torch.Tensor) -> None:
        for some in self.by_table(runs, tables):
            self.kernels.unpack(*some, wire)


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
