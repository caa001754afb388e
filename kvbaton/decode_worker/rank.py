"""The thread that reads and unpacks one decode rank's frames."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from queue import SimpleQueue

import torch

from kvbaton.decode_worker.load import Load
from kvbaton.decode_worker.receiver import Ending, Read, Receiver
from kvbaton.kernels.wire import Fence
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.machine import Timing
from kvbaton.kv_transfer.node import TICK_SECONDS
from kvbaton.kv_transfer.rank import POLL_SECONDS, Cache, Rank

# A read is polled at this part of the time for which nothing has landed, so a slow link costs no core.
_PATIENCE, _LONGEST_POLL_SECONDS = 1 / 16, 0.05


class DecodeRank(Rank[Receiver]):
    """`endings` gets each load once, after the last write to its blocks. Only this thread writes them."""

    def __init__(self, cache: Cache, host: str, transport: str, slots: Slots, timing: Timing) -> None:
        receiver = Receiver(
            cache.shard, [pages.block_size for pages in cache.pages], slots, timing, cache.scales
        )
        super().__init__(receiver, cache, slots, host, transport)
        self.endings: SimpleQueue[Ending] = SimpleQueue()
        self._due: list[tuple[Future[str | None], Read]] = []  # to start once their peers have answered
        self._moved = 0.0  # when a read last started or landed
        self._reads: dict[int, Read] = {}  # by Mooncake's handle
        self._fences: dict[str, Fence] = {}  # by request, until its load has ended
        self._ended: list[Ending] = []  # but not yet cleared, as their fences are not passed

    def begin(self, loads: Sequence[Load]) -> None:
        """For the engine's thread. A step that it has queued may still write these blocks for their last
        owner, so the frames are fetched now, and unpacked when the device has run that step."""
        if loads:
            fence = self.cache.kernels.fence()
            with self.locked() as receiver:
                for load in loads:
                    self._fences[load.request_id] = fence
                    receiver.begin(load, time.monotonic())

    def work(self) -> float:
        self._start_reads()
        landed = self._finish_one_read()
        with self.locked() as receiver:
            endings, self._ended = self._ended + receiver.take_endings(), []
        for ending in endings:
            if not self._may_write(ending.request_id):
                self._ended.append(ending)
                continue
            self._fences.pop(ending.request_id, None)
            self.cache.unpack(ending.zeros, ending.tables, torch.empty(0, dtype=torch.uint8))
            self.endings.put(ending)
        if landed:
            self._moved = time.monotonic()
            return 0.0
        if self._ended:
            return POLL_SECONDS
        if not self._reads and not self._due:
            return TICK_SECONDS
        return min(_LONGEST_POLL_SECONDS, max(POLL_SECONDS, (time.monotonic() - self._moved) * _PATIENCE))

    def _may_write(self, request_id: str) -> bool:
        return request_id not in self._fences or self._fences[request_id].query()

    def _start_reads(self) -> None:
        while True:
            with self.locked() as receiver:
                read = receiver.next_read(time.monotonic())
            if read is None:
                break
            self._moved = time.monotonic()
            name = self.transport.peers.name(read.frame.segment, read.transfer.load.params.boot_id)
            self._due.append((name, read))
        due, self._due = self._due, []
        for name, read in due:
            with self.locked() as receiver:
                wanted = receiver.is_open(read.transfer)
            if wanted and not name.done():
                self._due.append((name, read))
                continue
            segment = name.result() if wanted else None
            handle = segment and self.transport.start_read(segment, read.frame.address, read.slot, read.size)
            if handle:
                self._reads[handle] = read
            else:
                self._finish(read, succeeded=False)

    def _finish_one_read(self) -> bool:
        """One at a time, so that frames announced meanwhile go on the wire before the next unpack."""
        for handle, read in self._reads.items():
            if not self._may_write(read.transfer.load.request_id):
                continue
            succeeded = self.transport.outcome(handle)
            if succeeded is not None:
                self._finish(self._reads.pop(handle), succeeded)
                return True
        return False

    def _finish(self, read: Read, succeeded: bool) -> None:
        with self.locked() as receiver:
            wanted = receiver.landed(read, succeeded, time.monotonic())
        seconds = 0.0
        if wanted:
            self.flush()
            began = time.monotonic()
            self.cache.unpack(read.runs, read.transfer.load.tables, self.buffer.slots[read.slot])
            seconds = time.monotonic() - began
        with self.locked() as receiver:
            receiver.free(read, seconds)
