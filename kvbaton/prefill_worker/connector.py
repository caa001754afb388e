"""vLLM's hooks on a prefill worker, translated for `Leases` in the scheduler and `Sender` in each rank."""

import logging
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorTransferResults
from vllm.v1.request import RequestStatus

from kvbaton.engine import tables, versions
from kvbaton.engine.connector import Connector, RankHandshake
from kvbaton.engine.identity import prompt_of
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.machine import Timing
from kvbaton.kv_transfer.rank import Cache
from kvbaton.prefill_worker.hidden_states.exporter import Exporter, start_exporting
from kvbaton.prefill_worker.hidden_states.extraction import extraction_of, find_layer
from kvbaton.prefill_worker.hidden_states.orders import Order, Orders
from kvbaton.prefill_worker.layers import Layers
from kvbaton.prefill_worker.leases import Leases
from kvbaton.prefill_worker.rank import PrefillRank
from kvbaton.prefill_worker.sender import Mark
from kvbaton.protocol.messages import Committed, Refusal
from kvbaton.protocol.transfer import PrefillParams

logger = logging.getLogger(__name__)


@dataclass
class PrefillStep(KVConnectorMetadata):  # type: ignore[misc]
    """From the scheduler to every rank."""

    marks: dict[str, Mark] = field(default_factory=dict)  # by transfer; true once this step has run
    closed: list[Committed | Refusal] = field(default_factory=list)
    freed: set[str] = field(default_factory=set)  # finished requests whose blocks vLLM may now have back
    exports: list[Order] = field(default_factory=list)  # these keep their blocks until written, even if freed


class PrefillConnector(Connector):
    worker_role = "prefill"

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        self._extraction = extraction_of(vllm_config)
        self._exporter: Exporter | None = None
        super().__init__(vllm_config, role, kv_cache_config)

    def shutdown(self) -> None:
        super().shutdown()
        if self._exporter:
            self._exporter.close()

    # The scheduler's half.

    def set_xfer_handshake_metadata(self, metadata: dict[int, RankHandshake]) -> None:
        self._leases = self._start_scheduler(Leases, metadata)
        self._running: dict[str, tuple[str, Any]] = {}  # (transfer, request) by request id
        self._held: dict[str, str] = {}  # request id by transfer
        self._pinned: dict[str, list[Any]] = {}  # by transfer: the blocks of its windows and states
        self._orders: Orders | None = None
        if self._extraction:
            group, _ = find_layer(self._kv_cache_config)
            self._orders = Orders(self._extraction, group, metadata[0].exporter)

    def on_new_request(self, request: Any) -> None:
        super().on_new_request(request)
        if self._orders:
            self._orders.admit(request)
        if not (request.kv_transfer_params or {}).get("do_remote_decode"):
            return
        try:
            params = msgspec.convert(request.kv_transfer_params, PrefillParams)
        except msgspec.ValidationError as error:
            logger.warning("No KV is offered for a request with bad kv_transfer_params: %r", str(error))
            return
        prompt = prompt_of(request)
        with self._leases.locked() as leases:
            blocks = sum(group.blocks(request.num_prompt_tokens) for group in self._groups)
            if not leases.offer(params.transfer_id, prompt, params.collector, blocks):
                return
            self._running[request.request_id] = (params.transfer_id, request)
            if self._is_recurrent and not self._cut(request):
                leases.revoke(params.transfer_id, "the prompt ends in an image, where no state can be taken")

    def _cut(self, request: Any) -> bool:
        """A state cannot go back, so the request must end at the token from which decode goes on."""
        stop = request.num_prompt_tokens - self._grant.tail
        if any(item.mm_position.offset + item.mm_position.length > stop for item in request.mm_features):
            return False
        if stop > 0:  # or decode asks for nothing
            versions.cut_prompt(request, stop, self._kv_cache_config, self._vllm_config)
        request.max_tokens = 1
        return True

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        """None passes the request over, and those behind it go first."""
        transfer, _ = self._running.get(request.request_id, ("", None))
        with self._leases.locked() as leases:
            return (0 if leases.may_start(transfer, self._kv_cache_config.num_blocks) else None), False

    def build_connector_meta(self, scheduler_output: Any) -> PrefillStep:
        self._begin_step(scheduler_output)
        step = PrefillStep()
        with self._leases.locked() as leases:
            # The step that reuses a preempted request's blocks has not begun, so this is in time.
            for request_id in self._running.keys() & (scheduler_output.preempted_req_ids or ()):
                leases.revoke(self._running[request_id][0], "prefill preempted the request")
            for request_id, tokens in scheduler_output.num_scheduled_tokens.items():
                transfer, request = self._running.get(request_id, ("", None))
                if leases.schedule(transfer):
                    step.marks[transfer] = mark = self._mark(request, tokens)
                    if mark.ready == mark.prompt_tokens and not self._pin(transfer, request):
                        del step.marks[transfer]
                        leases.revoke(transfer, "prefill no longer has the start of the prompt's window")
            step.closed = leases.take_closed()
        for end in step.closed:
            self._kv_cache_manager.block_pool.free_blocks(self._pinned.pop(end.transfer, ()))
        step.freed = {self._held.pop(end.transfer) for end in step.closed if end.transfer in self._held}
        if self._orders and (exports := self._orders.take()):
            step.exports = exports
            step.freed |= {order.request_id for order in exports}.difference(self._held.values())
        return step

    def _mark(self, request: Any, scheduled_tokens: int) -> Mark:
        ready = min(request.num_computed_tokens + scheduled_tokens, request.num_prompt_tokens)
        own = tables.tables_of(self._groups, self._kv_cache_manager.get_block_ids(request.request_id), ready)
        return Mark(own, request.num_prompt_tokens, ready)

    def _pin(self, transfer: str, request: Any) -> bool:
        """Decode goes on from before the prompt's end, and needs blocks that vLLM gives back there."""
        stop = request.num_prompt_tokens - (0 if self._is_recurrent else self._grant.tail)
        if transfer in self._pinned or stop <= 0:
            return True
        blocks = tables.passing(self._groups, self._kv_cache_manager.get_blocks(request.request_id), stop)
        if any(block.is_null for block in blocks):
            return False
        self._kv_cache_manager.block_pool.touch(blocks)
        self._pinned[transfer] = blocks
        return True

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, Any]:
        params = self._orders.finish(request, block_ids) if self._orders else None
        return self._finish(request) or params is not None, params

    def _finish(self, request: Any) -> bool:
        super()._finish(request)
        if request.request_id not in self._running:
            return False
        transfer, _ = self._running.pop(request.request_id)
        with self._leases.locked() as leases:
            # An end token or a stop token ends the request as well as its length does.
            if request.status == RequestStatus.FINISHED_ABORTED or not request.num_output_tokens:
                leases.revoke(transfer, "the request was aborted on prefill")
            held = leases.hold(transfer, time.monotonic())
        if held:
            self._held[transfer] = request.request_id
        return held

    # Each rank's half.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        super().register_kv_caches(kv_caches)
        if self._extraction and self._handshake:
            self._exporter = start_exporting(
                self._extraction, self._vllm_config, self._kv_cache_config, kv_caches
            )
            self._handshake.exporter = self._exporter.address if self._exporter else ""

    def _make_rank(
        self, cache: Cache, host: str, transport: str, slots: Slots, timing: Timing
    ) -> PrefillRank:
        self._rank = PrefillRank(cache, host, transport, slots, timing)
        self._freed: set[str] = set()
        # With micro-batches, a layer's hook fires when only a part of the step's rows are written.
        self._layers = Layers(() if self._vllm_config.parallel_config.use_ubatching else cache.shard.planes)
        self._own_planes = frozenset(i for i in cache.shard.held if not cache.shard.planes[i].draft)
        self._unsaved: dict[str, Mark] = {}
        return self._rank

    def bind_connector_metadata(self, connector_metadata: PrefillStep) -> None:
        super().bind_connector_metadata(connector_metadata)
        # A pack that is under way may still read these blocks, but its transfer can no longer be committed.
        self._freed |= connector_metadata.freed
        if self._exporter:
            self._exporter.begin(connector_metadata.exports, self._rank.cache.kernels.fence)
        self._rank.end(connector_metadata.closed)
        # Nothing is ready yet, but from now on the rank can tell decode that it is computing.
        self._rank.advance(connector_metadata.marks, frozenset())
        self._layers.begin(len(connector_metadata.marks), time.monotonic())
        self._unsaved = connector_metadata.marks

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """In a captured graph this is never called, and a chunk leaves when its step ends."""
        if planes := self._layers.written(layer_name, time.monotonic()):
            self._rank.advance(self._get_connector_metadata().marks, planes)

    def wait_for_save(self) -> None:
        self._unsaved = {}
        self._rank.advance(self._get_connector_metadata().marks)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        # With a drafter, the first runner puts `wait_for_save` off, and on all but the last stage omits it.
        unsaved, self._unsaved = self._unsaved, {}
        self._rank.advance(unsaved, self._own_planes)
        # vLLM frees the blocks once every rank has reported, so the exporter's can hold them for all.
        freed = self._freed - (self._exporter.reading() if self._exporter else set())
        self._freed -= freed
        return KVConnectorTransferResults(finished_sending=freed)
