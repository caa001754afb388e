"""The thread that packs and announces one prefill rank's frames."""

import time
from collections import deque
from collections.abc import Mapping, Sequence, Set

from kvbaton.kernels.reference import squared_error
from kvbaton.kernels.wire import Fence
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.machine import Timing
from kvbaton.kv_transfer.node import TICK_SECONDS
from kvbaton.kv_transfer.rank import POLL_SECONDS, Cache, Rank
from kvbaton.prefill_worker.sender import Mark, Sender
from kvbaton.protocol.messages import Committed, Refusal


class PrefillRank(Rank[Sender]):
    def __init__(self, cache: Cache, host: str, transport: str, slots: Slots, timing: Timing) -> None:
        super().__init__(Sender(cache.shard, slots, timing), cache, slots, host, transport)
        # Still on the device. Under the lock.
        self._steps: deque[tuple[Fence, dict[str, Mark], Set[int] | None]] = deque()

    def advance(self, marks: Mapping[str, Mark], planes: Set[int] | None = None) -> None:
        """For the engine's thread, once it has queued a step, or the part of one that writes `planes`.

        The marks hold when the device has run that.
        """
        if marks:
            fence = self.cache.kernels.fence()
            with self.locked(wake=True):
                self._steps.append((fence, dict(marks), planes))

    def end(self, endings: Sequence[Committed | Refusal]) -> None:
        with self.locked(wake=bool(endings)) as sender:
            for ending in endings:
                sender.close(ending)
                for _, marks, _ in self._steps:
                    marks.pop(ending.transfer, None)

    def work(self) -> float:
        with self.locked() as sender:
            now = time.monotonic()
            while self._steps and self._steps[0][0].query():
                _, marks, planes = self._steps.popleft()
                for transfer, mark in marks.items():
                    sender.advance(transfer, mark, now, planes)
            pack = sender.next_pack(now)
        if pack is None:
            return POLL_SECONDS if self._steps else TICK_SECONDS
        runs, wire = pack.cut.runs, self.buffer.slots[pack.slot]
        cache, energies = self.cache, (0.0, 0.0)
        finite = cache.pack(runs, pack.tables, wire, pack.scales)
        seconds = time.monotonic() - now
        if finite and pack.fetch.measure:
            for some, blocks in cache.by_table(runs, pack.tables):
                error, signal = squared_error(cache.pages, some, blocks, wire, pack.scales)
                energies = (energies[0] + error, energies[1] + signal)
        with self.locked() as sender:
            sender.counts["clipped_values"] = cache.kernels.clipped
            if finite:
                sender.announce(pack, self.transport.segment, wire.data_ptr(), energies, seconds)
            else:
                sender.fail(pack.fetch.transfer, "prefill's KV holds a value that is not finite")
        return 0.0
