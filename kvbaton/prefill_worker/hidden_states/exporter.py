"""The threads that write hidden states."""

import json
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.utils.network_utils import get_ip

from kvbaton.engine import patches
from kvbaton.engine.versions import cache_layers
from kvbaton.kernels.wire import Fence
from kvbaton.kv_transfer.machine import Timing
from kvbaton.kv_transfer.node import TICK_SECONDS, Node
from kvbaton.kv_transfer.sockets import Sockets
from kvbaton.prefill_worker.hidden_states import cache, folder
from kvbaton.prefill_worker.hidden_states.extraction import Extraction, find_layer
from kvbaton.prefill_worker.hidden_states.ledger import Ledger
from kvbaton.prefill_worker.hidden_states.orders import Order

logger = logging.getLogger(__name__)

# Each holds one prompt's states in host memory. The rest wait in the cache, so a slow disk slows admission.
_WRITERS = 4


def start_exporting(
    extraction: Extraction, config: Any, cache_config: Any, caches: Mapping[str, Any]
) -> "Exporter | None":
    """For each rank, with the caches that vLLM registers. All have the same states, so the first writes."""
    patches.watch_warm_up(
        resolve_obj_by_qualname(config.parallel_config.worker_cls), extraction.check_outputs
    )
    if get_tensor_model_parallel_rank():
        return None
    exporter = Exporter(extraction, _discover(config, cache_config, caches), get_ip(), Timing())
    exporter.start()
    return exporter


def _discover(config: Any, cache_config: Any, caches: Mapping[str, Any]) -> cache.States:
    _, name = find_layer(cache_config)
    module, spec = (
        config.compilation_config.static_forward_context[name],
        cache_layers(cache_config)[name].spec,
    )
    cache.check_private(name, caches, cache_config.num_blocks)

    def write(rows: torch.Tensor, slots: torch.Tensor) -> None:
        module.impl.do_kv_cache_update(module, rows, caches[name], slots)

    return cache.prove(caches[name], spec.block_size, (module.num_heads, module.head_size), write)


class Exporter(Node[Ledger]):
    """The node's thread answers the HTTP server, so neither it nor a step ever waits for the disk."""

    def __init__(self, extraction: Extraction, states: cache.States, host: str, timing: Timing) -> None:
        folder.prepare(extraction.folder)
        super().__init__(Ledger(timing), Sockets(host))
        self._folder, self._states = extraction.folder, states
        self._metadata = {"layers": json.dumps(extraction.layers)}
        self._runtime = runtime = torch.get_device_module(states.device)
        self._stream = runtime.Stream()  # so that copies neither wait for later steps nor delay them
        self._writers = ThreadPoolExecutor(_WRITERS, "kvbaton-export", runtime.set_device, (states.device,))

    def begin(self, orders: Iterable[Order], fence: Callable[[], Fence]) -> None:
        """For the engine's thread, which has queued the steps that computed these prompts."""
        for order in orders:
            with self.locked() as ledger:
                is_new = ledger.begin(order.export_id, order.request_id, time.monotonic())
            if is_new:
                self._writers.submit(self._export, order, fence())

    def reading(self) -> set[str]:
        with self.locked() as ledger:
            return ledger.reading()

    def close(self) -> None:
        super().close()
        self._writers.shutdown(wait=False, cancel_futures=True)

    def work(self) -> float:
        with self.locked() as ledger:
            unwanted = ledger.take_unwanted()
        for export_id in unwanted:
            self._writers.submit(self._remove, export_id)
        return TICK_SECONDS

    def _export(self, order: Order, computed: Fence) -> None:
        try:
            computed.synchronize()
            with self._runtime.stream(self._stream):
                rows = self._states.read(order.blocks, order.tokens)
            with self.locked() as ledger:
                if not ledger.is_open(order.export_id):  # the blocks may have been another's by now
                    return
            tensors = {"hidden_states": rows, "token_ids": torch.tensor(order.token_ids)}
            folder.write(self._folder, order.export_id, tensors, self._metadata)
        except Exception as error:  # any, or the request would wait for its deadline
            failure = f"could not write to {self._folder}: {error}"
            logger.error("The export of hidden states %s", failure)
            with self.locked() as ledger:
                ledger.fail(order.export_id, failure)
        else:
            with self.locked(wake=True) as ledger:
                ledger.written(order.export_id)

    def _remove(self, export_id: str) -> None:
        try:
            folder.remove(self._folder, export_id)
        except OSError as error:
            logger.warning("Hidden states that no client was told of could not be removed: %s", error)
