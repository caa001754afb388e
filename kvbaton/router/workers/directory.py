"""Which workers have which models. An alias or an adapter is in no descriptor, only in `/v1/models`."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TypeVar

import msgspec

from kvbaton.router.errors import ApiError, WorkerError
from kvbaton.router.formats.body import Fields, field, raw, split_object
from kvbaton.router.policy.placement import Worker
from kvbaton.router.workers.fleet import Fleet
from kvbaton.router.workers.member import Member
from kvbaton.router.workers.upstream import Upstream

# How long a name stays with the workers that had it. Others may have loaded it since.
KEPT_SECONDS = 10.0
# Between two rounds of asking every worker, since any client can start one with a name that none has.
_PAUSE_SECONDS = 0.2
_PATIENCE_SECONDS = 3.0  # for the last workers of a round


class _Listed(msgspec.Struct):
    data: list[Fields]


_Named = TypeVar("_Named", Worker, Member)
Cards = dict[str, Fields]  # by the model's name
Survey = dict[str, tuple[Fields, Cards]]  # by the worker's id: its whole answer, and the cards in it


class Directory:
    def __init__(self, fleet: Fleet, upstream: Upstream) -> None:
        self._fleet, self._upstream = fleet, upstream
        self._found: dict[str, tuple[frozenset[str], float]] = {}  # the workers' ids, and until when
        self._round: asyncio.Task[Survey] | None = None
        self._began = -_PAUSE_SECONDS

    def holders(self, fields: Fields, workers: Iterable[_Named]) -> list[_Named]:
        """Those that had the request's model when `find` last looked for it. Empty if it has not lately."""
        if not self._found or not isinstance(name := field(fields, "model"), str) or name not in self._found:
            return []
        ids, until = self._found[name]
        if time.monotonic() >= until:
            del self._found[name]
            return []
        return [worker for worker in workers if worker.id in ids]

    def named(self, fields: Fields, workers: list[Worker]) -> list[Worker]:
        """The holders of the request's model, or else those whose served name it is."""
        name = field(fields, "model")
        return self.holders(fields, workers) or [worker for worker in workers if worker.model == name]

    async def find(self, fields: Fields) -> bool:
        """After a 404: whether any worker has the model that this request names."""
        if not isinstance(name := field(fields, "model"), str):
            return False
        ids = frozenset(worker for worker, (_, cards) in (await self._survey()).items() if name in cards)
        now = time.monotonic()
        self._found = {each: entry for each, entry in self._found.items() if each != name and entry[1] > now}
        if ids:
            self._found[name] = ids, now + KEPT_SECONDS
        return bool(ids)

    async def listing(self) -> bytes:
        """The answer to `/v1/models`: each name that any worker in rotation has, once."""
        if not (answers := list((await self._survey()).values())):
            raise ApiError(503, "No worker is ready; /fleet has the state of each.")
        merged: Cards = {}
        for _, cards in answers:
            merged |= {name: card for name, card in cards.items() if name not in merged}
        return msgspec.json.encode(answers[0][0] | {"data": raw([*merged.values()])})

    async def _survey(self) -> Survey:
        """From a round that begins after this call. Those who wait for one share it."""
        asked = time.monotonic()
        while self._round is None or self._began < asked:
            if (pause := self._began + _PAUSE_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            elif self._round and not self._round.done():
                await asyncio.wait([self._round])
            else:
                self._began, self._round = time.monotonic(), asyncio.create_task(self._ask_all())
        return await asyncio.shield(self._round)

    async def _ask_all(self) -> Survey:
        workers = sorted(self._fleet.snapshot(), key=lambda w: (w.model, w.descriptor.role != "decode"))
        urls = {worker.id: worker.url for worker in [w for w in workers if not w.doubted] or workers}
        calls = {name: asyncio.create_task(self._ask(url)) for name, url in urls.items()}
        pending = set(calls.values())
        while pending and not any(call.done() and call.result() for call in calls.values()):
            _, pending = await asyncio.wait(pending, timeout=_PATIENCE_SECONDS)
        for call in pending:
            call.cancel()
        return {name: said for name, call in calls.items() if call not in pending and (said := call.result())}

    async def _ask(self, url: str) -> tuple[Fields, Cards] | None:
        with suppress(WorkerError, ValueError):
            body = (await self._upstream.call("GET", url + "/v1/models")).body
            cards = msgspec.json.decode(body, type=_Listed).data
            return split_object(body), {str(field(card, "id")): card for card in cards}
        return None
