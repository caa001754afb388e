"""A vLLM worker extension through which tests look into a real rank's cache, and break its hand-over."""

import os
import threading
import time
from functools import partial
from unittest import mock

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group


class Inspector:
    def poison(self):
        """Attention multiplies masked rows by zero, so a row that is left alone spoils the answer."""
        for pages in get_kv_transfer_group()._rank.cache.pages:
            pages.view[1:] = float("nan")  # no request owns block 0

    def watch(self):
        """Remember the block table of the next transfer."""
        connector = get_kv_transfer_group()
        bind = type(connector).bind_connector_metadata

        def remember(step):
            for table in (*getattr(step, "marks", {}).values(), *getattr(step, "loads", ())):
                self.watched_blocks = table.tables[0].tolist()
            bind(connector, step)

        connector.bind_connector_metadata = remember

    def save(self, folder):
        """Write those blocks as [layer, K or V, head, token, channel], read without kvbaton's layouts."""
        layers = []
        for cache in self.model_runner.kv_caches:
            blocks = cache[self.watched_blocks]
            count, heads, size, width = *blocks.shape[:3], blocks.shape[3] // 2
            keys, values = blocks.view(count, heads, 2, -1).unbind(2)
            keys = keys.reshape(count, heads, width, size).transpose(2, 3)
            both = torch.stack([keys, values.reshape(count, heads, size, width)])
            layers.append(both.transpose(1, 2).flatten(2, 3))
        torch.save(torch.stack(layers), f"{folder}/{self.rank}.pt")
        return self.watched_blocks

    def mend(self):
        """Undo `poison`, `watch` and any fault."""
        mock.patch.stopall()
        vars(get_kv_transfer_group()).pop("bind_connector_metadata", None)
        for pages in get_kv_transfer_group()._rank.cache.pages:
            if pages.view.is_floating_point():
                pages.view.nan_to_num_(0.0)

    def swap_heads(self):
        """On prefill: send each of the first two heads in the other's place."""

        def swap():
            for cache in self.model_runner.kv_caches:
                cache[:, [0, 1]] = cache[:, [1, 0]]

        def swapped(pack, *args):
            swap()
            finite = pack(*args)
            swap()
            return finite

        self._pack_between_steps(swapped)

    def misplace(self, name):
        """On decode: the planes of this name get their heads in reverse, or a single head its channels."""
        rank = get_kv_transfer_group()._rank
        cache, put = rank.cache, rank.endings.put

        def misplaced(ending):
            for index, pages in zip(cache.shard.held, cache.pages, strict=True):
                if cache.shard.planes[index].name == name:
                    own = ending.tables[cache.shard.planes[index].group]
                    pages.view[own] = pages.view[own].flip(1 if pages.view.shape[1] > 1 else 5)
            put(ending)

        endings = mock.Mock(wraps=rank.endings, put=misplaced)
        mock.patch.object(rank, "endings", endings).start()

    def sent_bytes(self):
        with get_kv_transfer_group()._rank.locked() as sender:
            return sender.counts["transfer_bytes"]

    def spoil(self):
        """On prefill: put an infinity among the rows that are about to be packed."""

        def spoiled(pack, runs, blocks, *rest):
            page = self.model_runner.kv_caches[-1][blocks[0], 0].view(-1)
            kept, page[20] = float(page[20]), float("inf")
            finite = pack(runs, blocks, *rest)
            page[20] = kept
            return finite

        self._pack_between_steps(spoiled)

    def _pack_between_steps(self, faulty):
        """A fault that alters the cache while it packs must not alter prefill's own answer."""
        kernels, lock = get_kv_transfer_group()._rank.cache.kernels, threading.Lock()
        pack, execute = kernels.pack, self.model_runner.execute_model

        def alone(call, *args, **kwargs):
            with lock:
                return call(*args, **kwargs)

        mock.patch.object(kernels, "pack", partial(alone, faulty, pack)).start()
        mock.patch.object(self.model_runner, "execute_model", partial(alone, execute)).start()

    def slow_steps(self):
        """Leave a test the time to act in the middle of a chunked prefill."""
        connector = get_kv_transfer_group()
        wait = connector.wait_for_save
        mock.patch.object(connector, "wait_for_save", side_effect=lambda: (time.sleep(0.3), wait())).start()

    def pause_before_last_layer(self, flag):
        """On prefill: a step waits there until the file `flag` exists."""
        last = list(self.model_runner.get_model().model.layers)[-1]
        forward = last.forward

        def paused(*args, **kwargs):
            deadline = time.monotonic() + 30
            while not os.path.exists(flag) and time.monotonic() < deadline:
                time.sleep(0.02)
            return forward(*args, **kwargs)

        mock.patch.object(last, "forward", paused).start()

    def count_steps(self):
        """The steps, empty ones too, since the last call. The first call starts the count."""
        connector = get_kv_transfer_group()
        if not isinstance(connector.get_transfer_results, mock.Mock):
            mock.patch.object(connector, "get_transfer_results", wraps=connector.get_transfer_results).start()
        steps = connector.get_transfer_results.call_count
        connector.get_transfer_results.reset_mock()
        return steps

    def fail_reads(self, rank, times):
        """On one decode rank: have the real Mooncake read from an address that is not registered."""
        transport = get_kv_transfer_group()._rank.transport
        start, left = transport.start_read, threading.Semaphore(int(times))

        def failing(segment, address, slot, size):
            return start(segment, 4096 if left.acquire(blocking=False) else address, slot, size)

        if self.rank == int(rank):
            mock.patch.object(transport, "start_read", failing).start()

    def stall_reads(self):
        """On decode: reads stay pending, as they do on a frozen link."""
        mock.patch.object(get_kv_transfer_group()._rank.transport, "outcome", return_value=None).start()
