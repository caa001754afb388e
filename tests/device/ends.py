"""One rank in a process of its own, as in an engine, with a cache that comes from the test's."""

import torch

from kvbaton.decode_worker.rank import DecodeRank
from kvbaton.kernels.wire import Pages
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.machine import Timing
from kvbaton.kv_transfer.rank import Cache
from kvbaton.prefill_worker.rank import PrefillRank
from tests.device import machine
from tests.device.caches import Twins

HOST = "127.0.0.1"
SLOTS = Slots(count=4, size=512 << 10)


class End:
    """The methods run in the child, one after another, through `call`."""

    def open(self, role, index, transport, shard, paged, scales):
        kind, device = machine.kernels_and_device()
        device = device if device.type == "cpu" else torch.device(device.type, index)
        self._paged, self._twins = paged, Twins(device)
        pages = [Pages(self._twins.of(one.view), one.lines) for one in paged.planes]
        make = PrefillRank if role == "prefill" else DecodeRank
        self._rank = make(Cache(shard, pages, kind(pages), scales), HOST, transport, SLOTS, Timing())
        self._rank.start()
        return self._rank.address, self._rank.transport.name

    def advance(self, marks):
        self._rank.advance(marks)

    def load(self, load):
        """Its failure, if any, and the cache's memory afterwards."""
        self._rank.begin([load])
        ending = self._rank.endings.get(timeout=120)
        self._twins.download()
        return ending.failure, self._paged.storage

    def close(self):
        self._rank.close()


_end = End()


def call(method, *args):
    return getattr(_end, method)(*args)
