"""The thread that packs and announces one prefill rank's frames."""

import time

from kvbaton.kernels.reference import squared_error
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.machine import Timing
from kvbaton.kv_transfer.node import TICK_SECONDS
from kvbaton.kv_transfer.rank import Cache, Rank
from kvbaton.prefill_worker.sender import Sender


class PrefillRank(Rank[Sender]):
    def __init__(self, cache: Cache, host: str, transport: str, slots: Slots, timing: Timing) -> None:
        super().__init__(Sender(cache.shard, slots, timing), cache, slots, host, transport)

    def work(self) -> float:
        with self.locked() as sender:
            pack = sender.next_pack(time.monotonic())
        if pack is None:
            return TICK_SECONDS
        runs, wire = pack.cut.runs, self.buffer.slots[pack.slot]
        kernels, energies = self.cache.kernels, (0.0, 0.0)
        finite = kernels.pack(runs, pack.blocks, wire, pack.scales)
        if finite and pack.fetch.measure:
            energies = squared_error(self.cache.pages, runs, pack.blocks, wire, pack.scales)
        with self.locked() as sender:
            sender.counts["clipped_values"] = kernels.clipped
            if finite:
                sender.announce(pack, self.transport.segment, wire.data_ptr(), energies)
            else:
                sender.fail(pack.fetch.transfer, "prefill's KV holds a value that is not finite")
        return 0.0
