"""vLLM's hooks on a decode worker, translated for `Claims` in the scheduler and `Receiver` in each rank."""

import logging
import math
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
)
from vllm.v1.request import RequestStatus

from kvbaton.decode_worker.claims import Claims, Outcome
from kvbaton.decode_worker.load import Load
from kvbaton.decode_worker.rank import DecodeRank
from kvbaton.decode_worker.room import Demand, Room
from kvbaton.decode_worker.stalls import Stalls
from kvbaton.decode_worker.timeline import Timeline, Work
from kvbaton.engine import metrics, tables
from kvbaton.engine.connector import Connector, RankHandshake
from kvbaton.engine.identity import prompt_of
from kvbaton.engine.versions import heed_connector
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.machine import Timing
from kvbaton.kv_transfer.rank import Cache
from kvbaton.protocol.messages import Grant, Refusal
from kvbaton.protocol.transfer import DecodeParams

logger = logging.getLogger(__name__)


@dataclass
class DecodeStep(KVConnectorMetadata):  # type: ignore[misc]
    """From the scheduler to every rank."""

    loads: list[Load] = field(default_factory=list)
    refused: dict[str, Refusal] = field(default_factory=dict)  # by request id: to be reported as failed loads
    cancelled: list[Refusal] = field(default_factory=list)


@dataclass
class DecodeWork(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """From a rank to the scheduler, with the loads that it reports."""

    ended: list[tuple[str, Work]]  # by request id

    def aggregate(self, other: "DecodeWork") -> "DecodeWork":
        return DecodeWork(self.ended + other.ended)


def _demand(request: Any, held: int) -> Demand:
    return Demand(request.num_tokens, request.max_tokens - request.num_output_tokens, held)


class DecodeConnector(Connector):
    worker_role = "decode"

    # The scheduler's half.

    def set_xfer_handshake_metadata(self, metadata: dict[int, RankHandshake]) -> None:
        self._claims = self._start_scheduler(
            lambda own, grant, timing, feed: Claims(own, grant.ranks, timing, feed), metadata
        )
        # By request id, until the hand-over has ended.
        self._open: dict[str, DecodeParams] = {}
        self._invalid: dict[str, Refusal] = {}
        self._cached_tokens: dict[str, int] = {}
        self._step = DecodeStep()
        self._admitted: dict[str, Any] = {}  # the requests that have been given blocks, until they finish
        self._room: Room | None = None  # of the step that is being scheduled
        self._stalls = Stalls()
        self._timelines: dict[str, Timeline] = {}  # until the ranks have reported too

    def on_new_request(self, request: Any) -> None:
        """The claim opens here, since a full scheduler never asks about its waiting requests."""
        super().on_new_request(request)
        if not self._runs_whole and heed_connector(request):
            self._refuse_to_prefill(request.request_id)
            return
        if not (request.kv_transfer_params or {}).get("do_remote_prefill"):
            return
        try:
            params = msgspec.convert(request.kv_transfer_params, DecodeParams)
        except msgspec.ValidationError as error:
            self._invalid[request.request_id] = Refusal("", f"bad kv_transfer_params: {error}")
            return
        prompt, now = prompt_of(request), time.monotonic()
        with self._claims.locked() as claims:
            if claims.open(params, prompt, now):
                self._timelines[request.request_id] = Timeline(params, request.trace_headers, now)
                self._open[request.request_id] = params
                self._stalls.open(request.request_id)
            else:
                self._invalid[request.request_id] = Refusal("", "another request has used this transfer id")

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        request_id = request.request_id
        # The last prompt token is computed here, since it gives the first token's logits.
        missing = request.num_prompt_tokens - 1 - num_computed_tokens
        if missing <= 0 or (request_id not in self._open and request_id not in self._invalid):
            decodes = 0 < num_computed_tokens == request.num_tokens - 1 and request_id not in self._invalid
            if decodes or self._runs_whole:
                return 0, False
            self._refuse_to_prefill(request_id)
        if request_id in self._open:
            with self._claims.locked() as claims:
                answer = claims.answer(self._open[request_id].transfer_id)
            if answer is None:
                return None, False
            self._cached_tokens[request_id] = num_computed_tokens
            if isinstance(answer, Grant):
                # A drafter that reads several tokens ahead leaves more, which only its like takes in a step.
                missing -= answer.tail - 1
                decodes = answer.tail <= self._grant.tail and (missing > 0 or num_computed_tokens > 0)
                if not (decodes or self._runs_whole):
                    self._refuse_to_prefill(request_id)
                elif missing <= 0:
                    return 0, False
                else:
                    return (missing, True) if self._has_room(request, num_computed_tokens) else (None, False)
        # vLLM has one way to refuse a request that has no blocks yet: a load that fails. It passes over
        # one that ends within a prefix hit on a part of a block.
        block = math.lcm(*(group.block_size for group in self._groups))
        return max(1, min(block, request.num_tokens - 1 - num_computed_tokens)), True

    def _has_room(self, request: Any, cached_tokens: int) -> bool:
        manager, config = self._kv_cache_manager, self._vllm_config
        if self._room is None:
            admitted = (
                _demand(other, tables.held(self._groups, manager.get_blocks(other.request_id)))
                for other in self._admitted.values()
            )
            free, seats = manager.block_pool.get_num_free_blocks(), config.scheduler_config.max_num_seqs
            self._room = Room(admitted, free, self._groups, seats)
        if self._room.closed:
            return False
        # A cached block that nobody is using counts as free, so a hit on it takes room too.
        hits = manager.get_computed_blocks(request)[0].blocks if cached_tokens else ()
        shared = sum(block.ref_cnt > 0 and not block.is_null for some in hits for block in some)
        return self._room.admit(_demand(request, shared))

    def _refuse_to_prefill(self, request_id: str) -> None:
        """One such step would spoil its whole batch, be it for a stray request or a preempted one."""
        transfer = ""
        if request_id in self._open:
            transfer = self._open[request_id].transfer_id
            self._close(request_id, "dropped")
        self._invalid.setdefault(request_id, Refusal(transfer, "this decode worker cannot prefill"))

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        request_id = request.request_id
        unasked = not num_external_tokens and request_id not in self._admitted  # as it needs no load
        if unasked and self._room and not self._room.closed:
            self._room = None  # to be counted again
        self._admitted[request_id] = request
        if not num_external_tokens:
            self._close(request_id, "dropped")
        elif request_id in self._invalid:
            self._step.refused[request_id] = self._invalid[request_id]
        else:
            params, start = self._open[request_id], self._cached_tokens[request_id]
            with self._claims.locked() as claims:
                answer, boot = claims.load(params.transfer_id), claims.descriptor.boot_id
            timeline = self._timelines[request_id]
            timeline.loaded = time.monotonic()
            if isinstance(answer, Refusal):
                self._step.refused[request_id] = answer
                return
            timeline.tokens, stop = num_external_tokens, start + num_external_tokens
            tables.keep_from_prefix_cache(self._kv_cache_manager, self._groups, request_id, start, stop)
            own = tables.tables_of(self._groups, blocks.get_block_ids(), stop)
            computed = stop if self._is_recurrent else request.num_prompt_tokens
            with_draft = answer.draft == self._grant.draft
            self._step.loads.append(
                Load(request_id, params, boot, answer, own, start, stop, computed, with_draft)
            )

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """All of them, or vLLM might zero blocks while a rank unpacks into them."""
        return tuple(range(len(self._kv_cache_config.kv_cache_groups)))

    def build_connector_meta(self, scheduler_output: Any) -> DecodeStep:
        self._begin_step(scheduler_output)
        step, self._step, self._room = self._step, DecodeStep(), None
        most = max(scheduler_output.num_scheduled_tokens.values(), default=0)
        has_prompt = most > self._grant.tail + self._vllm_config.num_speculative_tokens
        self._stalls.step(time.monotonic(), idle=not most, has_prompt=has_prompt)
        with self._claims.locked() as claims:
            step.cancelled = claims.take_cancelled()
        return step

    def update_connector_output(self, connector_output: Any) -> None:
        if meta := connector_output.kv_connector_worker_meta:
            for request_id, work in meta.ended:
                if timeline := self._timelines.get(request_id):
                    timeline.add(work)
        # A failed load has been closed already: vLLM finishes its request before it calls this.
        for request_id in connector_output.finished_recving or ():
            self._close(request_id, "done")
            self._record(request_id)

    def _finish(self, request: Any) -> bool:
        """vLLM itself keeps the blocks of a request that is loading, until every rank has reported it."""
        self._admitted.pop(request.request_id, None)
        failed = request.status == RequestStatus.FINISHED_ERROR
        self._close(request.request_id, "failed" if failed else "dropped")
        return super()._finish(request)

    def _close(self, request_id: str, outcome: Outcome) -> None:
        cached = self._cached_tokens.pop(request_id, 0)
        loaded = self._admitted.get(request_id) if outcome == "done" else None
        stall = self._stalls.close(request_id, loaded.num_prompt_tokens - cached if loaded else 0)
        with self._claims.locked() as claims:
            if params := self._open.pop(request_id, None):
                timeline = self._timelines[request_id]
                timeline.outcome, timeline.granted = outcome, claims.granted(params.transfer_id)
                claims.close(params.transfer_id, outcome, stall)
            elif self._invalid.pop(request_id, None):
                claims.count(outcome)
        if params and timeline.loaded is None:
            self._record(request_id)

    def _record(self, request_id: str) -> None:
        if (timeline := self._timelines.pop(request_id, None)) is None:
            return
        now = time.monotonic()
        if timeline.outcome == "done":
            figures = metrics.of_handover(now - timeline.claimed, timeline.phases(now))
            with self._claims.locked() as claims:
                claims.counts.update(figures)
        if timeline.trace_headers and self._vllm_config.observability_config.otlp_traces_endpoint:
            from kvbaton.decode_worker.tracing import record_span  # vLLM runs without OpenTelemetry too

            record_span(timeline, now)

    # Each rank's half.

    def _make_rank(self, cache: Cache, host: str, transport: str, slots: Slots, timing: Timing) -> DecodeRank:
        self._rank = DecodeRank(cache, host, transport, slots, timing)
        self._work: list[tuple[str, Work]] = []
        return self._rank

    def bind_connector_metadata(self, connector_metadata: DecodeStep) -> None:
        """Loads begin here, before the forward pass, because `start_load_kv` may come after it."""
        super().bind_connector_metadata(connector_metadata)
        step = connector_metadata
        self._rank.begin(step.loads)
        with self._rank.locked(wake=bool(step.refused or step.cancelled)) as receiver:
            for request_id, refusal in step.refused.items():
                receiver.refuse(request_id, refusal)
            for refusal in step.cancelled:
                receiver.cancel(refusal)

    def wait_for_save(self) -> None:
        pass

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        with self._rank.locked() as receiver:
            receiver.counts["clipped_values"] = self._platform.clipped
        results = KVConnectorTransferResults()
        while not self._rank.endings.empty():
            ending = self._rank.endings.get()
            results.finished_recving.add(ending.request_id)
            self._work.append((ending.request_id, ending.work))
            if ending.failure:
                results.failed_recving.add(ending.request_id)
                logger.warning("The hand-over of %r did not complete: %r", ending.request_id, ending.failure)
        return results

    def build_connector_worker_meta(self) -> DecodeWork | None:
        work, self._work = self._work, []
        return DecodeWork(work) if work else None
