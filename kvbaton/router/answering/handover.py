"""One attempt at a hand-over: the prefill leg, the decode leg, and the release if decode does not collect.

Under our connector both legs start at once, so that KV leaves while prefill computes. That costs decode
nothing, since it gives a request no blocks until prefill has scheduled it.
"""

import asyncio
import secrets
import time
from contextlib import ExitStack
from dataclasses import dataclass

from msgspec import UNSET

from kvbaton.protocol.transfer import Codec, DecodeParams, PrefillParams
from kvbaton.router.answering import faults, prefill_leg
from kvbaton.router.answering.faults import AttemptError, LegRefusedError
from kvbaton.router.answering.prefill_leg import Failure, PrefillLeg
from kvbaton.router.errors import WorkerError
from kvbaton.router.formats import legs, pull
from kvbaton.router.formats.timeline import Attempt
from kvbaton.router.policy.placement import Pair, Worker, place_decode
from kvbaton.router.workers.calls import Interrupt
from kvbaton.router.workers.fleet import Fleet
from kvbaton.router.workers.upstream import Answer, Upstream

_CHECK_SECONDS = 1.0  # to be slower than this is not to have died
_WATCH_SECONDS = 0.5


@dataclass(frozen=True, slots=True)
class Handover:
    transfer_id: str
    prefill: PrefillLeg
    decode: Answer
    worker: Worker  # whose answer that is


@dataclass(frozen=True, slots=True)
class Handovers:
    fleet: Fleet
    upstream: Upstream
    codec: Codec  # unless an attempt names another
    overlaps: bool = True  # else decode asks when prefill has ended, so that each can be timed by itself

    async def attempt(
        self,
        pair: Pair,
        request: legs.Request,
        scope: ExitStack,
        codec: Codec | None = None,
        record: Attempt | None = None,
        *,
        probing: bool = False,
    ) -> Handover:
        """Return once decode has produced its first result. `scope` holds decode's load and connection.

        Raises AttemptError or LegRefusedError. A probe keeps to its pair, and waits for prefill's reply too.
        """
        # Never the client's request id, which may be reused or guessed.
        transfer_id = secrets.token_hex(16)
        claim = self.fleet.claim(pair.decode, scope, computes=False)
        self.fleet.links.tried(pair)
        began = time.monotonic()
        if pair.prefill.descriptor.compatibility.is_upstream:
            handover = await self._in_turn(pair, request, record, transfer_id, scope, probing)
        else:
            codec = codec or self.codec
            handover = await self._together(pair, request, record, transfer_id, scope, probing, codec)
        claim.result()
        self.fleet.links.worked(pair, began)
        if probing:
            await handover.prefill.reply()
        if not (request.name_export and pair.prefill.descriptor.exporter):  # else its reply is waited for
            handover.prefill.linger()
        return handover

    async def _together(
        self,
        pair: Pair,
        request: legs.Request,
        record: Attempt | None,
        transfer_id: str,
        scope: ExitStack,
        probing: bool,
        codec: Codec,
    ) -> Handover:
        source, wait, began, released = pair.prefill.descriptor, Interrupt(), time.monotonic(), False
        params = DecodeParams(
            transfer_id, source.endpoints[pair.prefill.rank], source.boot_id, codec, probing
        )

        def release() -> None:
            nonlocal released
            if not released:
                released = True
                self.upstream.release(pair.prefill, transfer_id)

        async def prefill_failed(failure: Failure) -> None:
            if not wait.armed:
                return
            if isinstance(failure, LegRefusedError):
                release()
                # Decode has the client's own body, so a refusal of its own comes first, whichever is quicker.
                # After a 400 there is no need to wait for one, if an engine can be shown that body whole.
                shown = failure.answer.status == 400 and (
                    source.runs_whole or pair.decode.descriptor.runs_whole
                )
                wait.fire(0 if shown else prefill_leg.GRACE_SECONDS)
            elif failure.fate == "unreachable" or not await self._has_arrived(pair.decode, transfer_id):
                wait.fire()

        async def watch_prefill() -> None:
            """Once it has replied, no call breaks if it dies, and decode would wait for a whole lease."""
            while not (prefill.answer and self.fleet.has_ended(pair.prefill)):
                await asyncio.sleep(_WATCH_SECONDS)
            if not await self._has_arrived(pair.decode, transfer_id):
                cause = f"{pair.prefill.id} stopped before its KV had arrived"
                prefill.failure = AttemptError(cause, "prefill", pair.prefill, fate="died")
                wait.fire()

        collector = f"{pair.decode.descriptor.boot_id}/{pair.decode.rank}"
        export_id = request.name_export(pair.prefill) if request.name_export and source.exporter else UNSET
        body = legs.prefill_leg(request, PrefillParams(transfer_id, collector, export_id=export_id))
        prefill = PrefillLeg(
            self.fleet, self.upstream, pair.prefill, request, body, record, on_failure=prefill_failed
        )
        # A request that ends well leaves the leg its grace. One that is cancelled or fails does not.
        scope.push(lambda kind, *_: prefill.drop() if kind else None)
        watch = asyncio.create_task(watch_prefill())
        try:
            try:
                async with wait:
                    # Prefill's leg leaves first, since all else waits for it.
                    await (asyncio.sleep(0) if self.overlaps else prefill.ended())
                    leg = request.as_leg("decode", record)
                    answer = await self._decode(pair.decode, leg, legs.decode_leg(request, params), scope)
            except TimeoutError:
                assert prefill.failure
                raise prefill.failure from None
            finally:
                watch.cancel()
            if answer.code != 200:
                release()
                raise await self._diagnose(pair, params, answer, prefill, time.monotonic() - began)
        except BaseException:
            prefill.drop()
            prefill.failure = None  # whose traceback would keep the request until a garbage collection
            release()
            raise
        return Handover(transfer_id, prefill, answer, pair.decode)

    async def _in_turn(
        self,
        pair: Pair,
        request: legs.Request,
        record: Attempt | None,
        transfer_id: str,
        scope: ExitStack,
        probing: bool,
    ) -> Handover:
        """Under an upstream connector, whose decode leg is built from prefill's reply."""
        source, target = pair.prefill, pair.decode
        body = legs.prefill_leg(pull.for_prefill(request), PrefillParams(transfer_id))
        prefill = PrefillLeg(self.fleet, self.upstream, source, request, body, record)
        try:
            reply = await prefill.reply()
        finally:
            prefill.drop()
        if (params := pull.decode_params(source, transfer_id, reply.body)) is None:
            raise AttemptError(f"{source.id} answered, but kept no blocks to hand over", "prefill", source)
        # One that has left rotation may exit at any moment, and only a decode worker can free those blocks.
        left = not probing and not self.fleet.in_rotation(target)
        if left and (other := place_decode(self.fleet.snapshot(), source)):
            target = other
            scope.close()
            self.fleet.claim(target, scope, computes=False)
            if record:
                record.worker = target.id
        leg = request.as_leg("decode", record)
        answer = await self._decode(target, leg, legs.decode_leg(request, params), scope)
        if answer.code != 200:  # there are no receipts, so either may be at fault
            raise AttemptError(faults.described(target, answer), "transfer", source, target)
        return Handover(transfer_id, prefill, answer, target)

    async def _decode(self, worker: Worker, request: legs.Request, body: bytes, scope: ExitStack) -> Answer:
        """Decode's first result, or a 5xx that may be another's fault."""
        try:
            answer = await self.upstream.generate(worker, request, body, scope)
        except WorkerError as error:
            raise faults.of_error(worker, "decode", error) from error
        if 400 <= answer.code < 500:
            raise LegRefusedError(worker, answer)
        if answer.code != 200 and (fault := faults.of_answer(worker, "decode", answer)).fate == "died":
            raise fault
        return answer

    async def _has_arrived(self, decode: Worker, transfer_id: str) -> bool:
        """An unstreamed answer gives no other sign that decode has its KV."""
        receipt = await self.upstream.receipt(decode, transfer_id)
        return receipt is not None and receipt.failure is None

    async def _diagnose(
        self, pair: Pair, params: DecodeParams, answer: Answer, prefill: PrefillLeg, seconds: float
    ) -> Failure:
        """vLLM calls every failed hand-over an internal error. Only the receipt has the cause."""
        if isinstance(prefill.failure, LegRefusedError):
            return prefill.failure
        receipt = await self.upstream.receipt(pair.decode, params.transfer_id)
        if receipt is None or receipt.failure is None:
            return faults.of_answer(pair.decode, "decode", answer)
        # The cause may reach the client, who must not learn the attempt's parameters.
        failure = receipt.failure.replace(params.transfer_id, "...").replace(params.endpoint, pair.prefill.id)
        failure = " ".join(failure.split())
        cause = f"the hand-over from {pair.prefill.id} to {pair.decode.id} failed: {failure}"
        if prefill.failure is None:
            await self.fleet.check([pair.prefill.id], _CHECK_SECONDS)  # its peer may know before a poll does
        if prefill.failure:
            return prefill.failure
        if not self.fleet.answers(pair.prefill):
            return AttemptError(cause, "prefill", pair.prefill, fate="died")
        self.fleet.links.failed(pair, failure, seconds)
        return AttemptError(cause, "transfer", pair.prefill, pair.decode)
