"""One request's hidden states: has prefill write them, and removes each file that the client is not told of.

The prefill leg writes them on its way. Where it cannot, as when there is no hand-over or prefill computes
only a part of the prompt, the prompt goes to a prefill worker once more.
"""

import logging
import secrets
from contextlib import suppress

import msgspec

from kvbaton.protocol.transfer import STATES_ERROR, STATES_PATH, ExportParams
from kvbaton.router.answering.dispatch import ATTEMPTS, Dispatcher, Reply
from kvbaton.router.answering.faults import AttemptError, LegRefusedError
from kvbaton.router.answering.prefill_leg import PrefillLeg
from kvbaton.router.errors import ApiError
from kvbaton.router.formats import legs
from kvbaton.router.policy.placement import Worker

log = logging.getLogger(__name__)


class _Exported(msgspec.Struct):
    kv_transfer_params: dict[str, str] | None = None


class Exports:
    def __init__(self, dispatcher: Dispatcher, request: legs.Request) -> None:
        self._dispatcher, self._request = dispatcher, request
        self._untold: dict[str, Worker] = {}  # by export id
        self._leg: PrefillLeg | None = None
        self._latest = ""  # the id that was given out last, which is that leg's
        self._suspects: list[str] = []
        self._cause = ""  # of the last leg's having no file

    def name(self, prefill: Worker) -> str:
        """A new export id. Nothing of the client's is in it, and it is not the transfer's."""
        self._latest = secrets.token_hex(16)
        self._untold[self._latest] = prefill
        return self._latest

    def follow(self, leg: PrefillLeg | None) -> None:
        """Take charge of the latest leg that has the client's prompt, if its worker exports."""
        if self._leg:
            self._leg.drop()
        self._leg = leg if leg and leg.worker.descriptor.exporter else None

    def close(self) -> None:
        self.follow(None)
        while self._untold:
            export_id, prefill = self._untold.popitem()
            self._dispatcher.upstream.discard(prefill, export_id)

    async def params(self, reply: Reply) -> dict[str, object] | None:
        """The client's `kv_transfer_params`, once its files are whole. None if the fleet exports nothing."""
        if self._leg:
            files = [await self._file() or await self._alone(self._request, reply)]
        elif reply.prefill is None and self._exports(reply.worker):
            files = [await self._alone(request, reply) for request in legs.each_prompt(self._request)]
        else:
            return None
        for export_id, _ in files:
            del self._untold[export_id]
        paths = [path for _, path in files]
        return {STATES_PATH: paths[0], **({f"{STATES_PATH}s": paths} if paths[1:] else {})}

    async def _alone(self, request: legs.Request, reply: Reply) -> tuple[str, str]:
        fleet, upstream = self._dispatcher.fleet, self._dispatcher.upstream
        warm = reply.prefill.worker if reply.prefill else reply.worker

        def cost(worker: Worker) -> tuple[int, ...]:
            failures = self._suspects.count(worker.id) + worker.doubted
            return failures, worker.id != warm.id, worker.inflight, worker.last_turn

        for _ in range(ATTEMPTS):
            able = (worker for worker in self._prefills(reply.worker) if worker.descriptor.exporter)
            if (worker := min(able, key=cost, default=None)) is None:
                raise ApiError(503, "No prefill worker is ready to export the prompt's hidden states.")
            if worker.id == warm.id and fleet.in_rotation(warm):
                worker = warm  # the data-parallel rank whose prefix cache has the prompt
            body = legs.export_leg(request, ExportParams(self.name(worker)))
            self.follow(PrefillLeg(fleet, upstream, worker, request, body))
            if file := await self._file():
                return file
        raise ApiError(502, f"The prompt's hidden states were not exported: {self._cause}.")

    async def _file(self) -> tuple[str, str] | None:
        """(export id, path) from the leg's reply, which comes when the file is whole."""
        assert self._leg
        worker, said = self._leg.worker, {}
        try:
            with suppress(ValueError):
                body = (await self._leg.reply()).body
                said = msgspec.json.decode(body, type=_Exported).kv_transfer_params or {}
        except LegRefusedError as refusal:
            raise ApiError(502, f"The prompt's hidden states were not exported: {refusal}.") from None
        except AttemptError as error:
            self._cause = str(error)
        else:
            if STATES_PATH in said:
                return self._latest, said[STATES_PATH]
            self._cause = f"{worker.id} {said.get(STATES_ERROR, 'wrote no file')}"
            if STATES_ERROR not in said:
                return None  # no fault, from a hand-over that leaves the prompt's end to decode
        self._suspects.append(worker.id)
        self._dispatcher.metrics.failure("export")
        log.warning("An export of hidden states failed: %s", self._cause)
        return None

    def _exports(self, answering: Worker) -> bool:
        """With no prefill worker ready, one that is down still shows that the client expects states."""
        members = self._dispatcher.fleet.members.values()
        known = [m.descriptor for m in members if m.descriptor and m.descriptor.exporter and not m.leaving]
        if not any(descriptor.compatibility.model == answering.model for descriptor in known):
            return False
        ready = self._prefills(answering)
        return not ready or any(worker.descriptor.exporter for worker in ready)

    def _prefills(self, answering: Worker) -> list[Worker]:
        """Those in rotation that compute what the answering worker does."""
        wanted = answering.descriptor.compatibility
        workers = (w for w in self._dispatcher.fleet.snapshot() if w.descriptor.role == "prefill")
        return [worker for worker in workers if worker.descriptor.compatibility == wanted]
