"""What a rank of either role has: its cache's kernels, a unified buffer and a transport."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvbaton.kernels.wire import Kernels, Pages, Scales
from kvbaton.kv_transfer.buffer import Slots, UnifiedBuffer
from kvbaton.kv_transfer.node import M, Node
from kvbaton.kv_transfer.planes import Shard
from kvbaton.kv_transfer.sockets import Sockets
from kvbaton.kv_transfer.transport import Transport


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
        self.buffer = UnifiedBuffer(slots)
        self.transport = Transport(host, transport, self.buffer)
        super().__init__(machine, Sockets(host))
