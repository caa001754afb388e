"""One attempt at a hand-over: the prefill leg, the decode leg, and the release if decode does not collect."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from kvbaton.protocol.transfer import Codec, DecodeParams, PrefillParams
from kvbaton.router import legs, pull, rewrite
from kvbaton.router.errors import UnreachableError, WorkerError
from kvbaton.router.fleet import Fleet
from kvbaton.router.metrics import Stage
from kvbaton.router.placement import Pair, Worker
from kvbaton.router.upstream import Answer, Upstream

_QUOTED_CHARACTERS = 300


class HandoverError(WorkerError):
    def __init__(self, cause: str, stage: Stage, *suspects: Worker, unreachable: bool = False) -> None:
        super().__init__(cause)
        self.stage = stage
        self.suspects = suspects
        self.unreachable = unreachable  # the suspect had gone before its leg, so nothing was tried on it


class LegRefusedError(Exception):
    """An engine found fault with the request itself."""

    def __init__(self, worker: Worker, answer: Answer) -> None:
        super().__init__(described(worker, answer))
        self.worker = worker
        self.answer = answer


@dataclass(frozen=True, slots=True)
class Handover:
    transfer_id: str
    prefill: Answer
    decode: Answer


def described(worker: Worker, answer: Answer) -> str:
    """An engine's error on one line. It is quoted, because it may repeat a client's text."""
    message = rewrite.error_message(rewrite.refusal(500, answer.body))
    return f"{worker.id} answered {answer.code}: {message[:_QUOTED_CHARACTERS]!r}"


def _decode_params(prefill: Worker, ours: DecodeParams, answer: Answer) -> DecodeParams | dict[str, Any]:
    if not prefill.descriptor.compatibility.is_upstream:
        return ours
    if (params := pull.decode_params(prefill, ours.transfer_id, answer.body)) is None:
        raise HandoverError(f"{prefill.id} answered, but kept no blocks to hand over", "prefill", prefill)
    return params


@dataclass(frozen=True, slots=True)
class Handovers:
    fleet: Fleet
    upstream: Upstream
    codec: Codec

    async def attempt(
        self,
        pair: Pair,
        request: legs.Request,
        scope: ExitStack,
        *,
        substitute: Callable[[Pair], Worker] | None = None,
        measure: bool = False,
    ) -> Handover:
        """Return once decode has produced its first result. `scope` holds decode's load and connection.

        `substitute` is asked for a decode worker if the pair's own is out of rotation when prefill ends.
        """
        source = pair.prefill.descriptor
        endpoint = source.endpoints[pair.prefill.rank]
        # Never the client's request id, which may be reused or guessed.
        params = DecodeParams(secrets.token_hex(16), endpoint, source.boot_id, self.codec, measure)
        # Decode is counted from now, or every request placed during this prefill would choose it too.
        scope.enter_context(self.fleet.loading(pair.decode))
        try:
            with self.fleet.loading(pair.prefill):
                cut = pull.for_prefill(request) if source.compatibility.is_upstream else request
                body = legs.prefill_leg(cut, PrefillParams(params.transfer_id))
                prefill = await self._leg(pair.prefill, request, body, scope)
            if prefill.code != 200:
                raise HandoverError(described(pair.prefill, prefill), "prefill", pair.prefill)
            body = legs.decode_leg(request, _decode_params(pair.prefill, params, prefill))
            if substitute and not self.fleet.in_rotation(pair.decode):
                other = substitute(pair)
                if other is not pair.decode:
                    scope.close()
                    scope.enter_context(self.fleet.loading(other))
                    pair = Pair(pair.prefill, other)
            decode = await self._leg(pair.decode, request, body, scope)
        except BaseException:
            self.upstream.release(pair.prefill, params.transfer_id)
            raise
        if decode.code != 200:
            self.upstream.release(pair.prefill, params.transfer_id)
            raise await self._diagnose(pair, params, decode)
        return Handover(params.transfer_id, prefill, decode)

    async def _leg(self, worker: Worker, request: legs.Request, body: bytes, scope: ExitStack) -> Answer:
        try:
            answer = await self.upstream.generate(worker, request, body, scope)
        except WorkerError as error:
            gone = isinstance(error, UnreachableError)
            raise HandoverError(str(error), worker.descriptor.role, worker, unreachable=gone) from error
        if 400 <= answer.code < 500:
            raise LegRefusedError(worker, answer)
        return answer

    async def _diagnose(self, pair: Pair, params: DecodeParams, answer: Answer) -> HandoverError:
        """vLLM calls every failed hand-over an internal error. Only the receipt has the cause."""
        if (
            pair.decode.descriptor.compatibility.is_upstream
        ):  # it keeps no receipts, so either may be at fault
            return HandoverError(described(pair.decode, answer), "transfer", pair.prefill, pair.decode)
        receipt = await self.upstream.receipt(pair.decode, params.transfer_id)
        if receipt is None or receipt.failure is None:
            return HandoverError(described(pair.decode, answer), "decode", pair.decode)
        # The cause may reach the client, who must not learn the attempt's parameters.
        failure = receipt.failure.replace(params.transfer_id, "...").replace(params.endpoint, pair.prefill.id)
        failure = " ".join(failure.split())
        cause = f"the hand-over from {pair.prefill.id} to {pair.decode.id} failed: {failure}"
        return HandoverError(cause, "transfer", pair.prefill, pair.decode)
