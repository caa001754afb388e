"""The thread that reads and unpacks one decode rank's frames."""

import time
from queue import SimpleQueue

import torch

from kvbaton.decode_worker.receiver import Ending, Read, Receiver
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.machine import Timing
from kvbaton.kv_transfer.node import TICK_SECONDS
from kvbaton.kv_transfer.rank import Cache, Rank

_POLL_SECONDS = 0.001  # Mooncake has no way to wake us when a read ends


class DecodeRank(Rank[Receiver]):
    """`endings` gets each load once, after the last write to its blocks. Only this thread writes them."""

    def __init__(self, cache: Cache, host: str, transport: str, slots: Slots, timing: Timing) -> None:
        receiver = Receiver(cache.shard, cache.pages[0].block_size, slots, timing, cache.scales)
        super().__init__(receiver, cache, slots, host, transport)
        self.endings: SimpleQueue[Ending] = SimpleQueue()
        self._reads: dict[int, Read] = {}  # by Mooncake's handle

    def work(self) -> float:
        self._start_reads()
        landed = self._finish_one_read()
        with self.locked() as receiver:
            endings = receiver.take_endings()
        for ending in endings:
            self.cache.kernels.unpack(ending.zeros, ending.blocks, torch.empty(0, dtype=torch.uint8))
            self.endings.put(ending)
        if landed:
            return 0.0
        return _POLL_SECONDS if self._reads else TICK_SECONDS

    def _start_reads(self) -> None:
        while True:
            with self.locked() as receiver:
                read = receiver.next_read(time.monotonic())
            if read is None:
                return
            handle = self.transport.start_read(read.frame.segment, read.frame.address, read.slot, read.size)
            if handle is None:
                self._finish(read, succeeded=False)
            else:
                self._reads[handle] = read

    def _finish_one_read(self) -> bool:
        """One at a time, so that frames announced meanwhile go on the wire before the next unpack."""
        for handle in self._reads:
            succeeded = self.transport.outcome(handle)
            if succeeded is not None:
                self._finish(self._reads.pop(handle), succeeded)
                return True
        return False

    def _finish(self, read: Read, succeeded: bool) -> None:
        with self.locked() as receiver:
            wanted = receiver.landed(read, succeeded, time.monotonic())
        if wanted:
            self.flush()
            self.cache.kernels.unpack(read.runs, read.transfer.load.blocks, self.buffer.slots[read.slot])
        with self.locked() as receiver:
            receiver.free(read)
