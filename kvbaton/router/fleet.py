"""The router's view of its workers: who they are, whether they answer, and how busy they are."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager

import msgspec

from kvbaton.protocol.descriptor import Descriptor, Role, difference
from kvbaton.protocol.routes import DESCRIPTOR_PATH, SECRET_VARIABLE
from kvbaton.router.errors import NotListeningError, WorkerError
from kvbaton.router.links import Links
from kvbaton.router.member import Member
from kvbaton.router.placement import Worker, place_pair
from kvbaton.router.roster import Listing
from kvbaton.router.upstream import Answer, Upstream

log = logging.getLogger(__name__)

_READY_POLL_SECONDS = 1.0
_UNREADY_POLL_SECONDS = 0.2
_CHECK_SECONDS = 1.0

# Silence is counted in beats and not by the clock, so a router that was itself frozen blames nobody.
_BEAT_SECONDS = 1.0
LOST_BEATS = 20
# A server that has closed its listener may be finishing answers. Had it died, its calls would have broken.
LOST_BEATS_NOT_LISTENING = 120


class Fleet:
    def __init__(self, upstream: Upstream) -> None:
        self.members: dict[str, Member] = {}
        self.enrolled = False  # whether it has been told who its members are
        self.model_name = ""  # one that is served, or the last that was
        self.links = Links()
        self._upstream = upstream
        upstream.on_break = self.doubt
        self._turns = itertools.count(1)
        self._polls: dict[asyncio.Task[None], Member] = {}  # also of those that left with requests open

    def enrol(self, listings: Iterable[Listing]) -> None:
        """Make these the members. One that leaves is watched until its requests have ended."""
        before, self.members, self.enrolled = self.members, {}, True
        for listing in listings:
            if (member := before.get(listing.id)) and member.listing.same_worker(listing):
                was, member.listing = member.state, listing
                if member.state != was:
                    log.info("%s is %s", member, member.state)
                del before[listing.id]
            else:
                member = Member(listing)
                # A task each, so that a hung worker delays no other.
                member.poll = asyncio.create_task(self._poll(member))
                self._polls[member.poll] = member
                member.poll.add_done_callback(self._polls.pop)
            self.members[listing.id] = member
        for member in before.values():
            log.info("%s has left", member)
            if member.poll and not member.inflight:
                member.poll.cancel()
        self._name_model()

    def snapshot(self) -> list[Worker]:
        """The workers in rotation."""
        members = self.members.values()
        return [worker for member in members if not member.hold and (worker := member.worker())]

    def in_rotation(self, worker: Worker) -> bool:
        """Whether a worker from an earlier snapshot takes traffic, and has not restarted or been replaced."""
        member = self._member(worker)
        return member is not None and member.state == "ready"

    def reaches_all(self) -> bool:
        """Whether every worker that may take traffic does, so that no other router could do better."""
        return self.enrolled and all(m.health == "ready" or m.hold for m in self.members.values())

    @contextmanager
    def loading(self, worker: Worker) -> Iterator[None]:
        """Count one request against a worker's rank for the length of the block. Enter it on placing."""
        loads, rank = self.members[worker.id].loads, worker.rank
        loads[rank] = (loads[rank][0] + 1, next(self._turns))
        try:
            yield
        finally:
            inflight, last_turn = loads[rank]
            loads[rank] = (inflight - 1, last_turn)

    def unreachable(self, worker: Worker) -> None:
        """Leave it out until it answers a poll. Having no load, it would draw every request until then."""
        if self.in_rotation(worker):
            self._lose(self.members[worker.id], "took no connection")

    def doubt(self, worker: Worker) -> None:
        """Make it the last choice until it answers a poll. One broken call is too little to leave it out."""
        if member := self._member(worker):
            member.doubted = True

    async def has_died(self, worker: Worker) -> bool:
        """Asks afresh, since its peer may know before the next poll does. To be slow is not to have died."""
        if (member := self._member(worker)) and member.health != "ready":
            return True
        try:
            async with asyncio.timeout(_CHECK_SECONDS):
                answer = await self._upstream.call("GET", worker.url + DESCRIPTOR_PATH)
        except TimeoutError:
            return False
        except WorkerError:
            return True
        found = _descriptor(worker.descriptor.role, answer)
        return isinstance(found, str) or found.boot_id != worker.descriptor.boot_id

    def why_no_pair(self) -> str:
        ready = {worker.descriptor.role: worker for worker in self.snapshot()}
        for role in ("decode", "prefill"):
            if role not in ready:
                absent = [f"{m.id} {m.why_not_ready()}" for m in self.members.values() if m.role == role]
                return f"no {role} worker is ready" + (f": {absent[0]}" if absent else "")
        prefill, decode = ready["prefill"], ready["decode"]
        differs = difference(prefill.descriptor.compatibility, decode.descriptor.compatibility)
        if differs is None:
            return "no pair serves the model that it names"
        return f"{prefill.id} and {decode.id} cannot pair, since {differs}"

    @asynccontextmanager
    async def polling(self) -> AsyncIterator[None]:
        """Members may be enrolled within this block, and their polls end with it."""
        watch = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            for task in (watch, *self._polls):
                task.cancel()
            await asyncio.gather(watch, *self._polls, return_exceptions=True)

    async def refresh(self, member: Member) -> None:
        try:
            answer = await self._upstream.call("GET", member.listing.url + DESCRIPTOR_PATH)
        except WorkerError as error:
            member.refuses = isinstance(error, NotListeningError)
            self._lose(member, str(error))
            return
        member.refuses = False
        if answer.status >= 500:
            self._lose(member, f"answered {answer.status}")
        elif isinstance(found := _descriptor(member.role, answer), str):
            self._reject(member, found)
        else:
            self._accept(member, found)

    def _member(self, worker: Worker) -> Member | None:
        member = self.members.get(worker.id)
        return member if member and member.is_still(worker) else None

    async def _poll(self, member: Member) -> None:
        while self.members.get(member.id) is member or member.inflight:
            await self.refresh(member)
            await asyncio.sleep(_READY_POLL_SECONDS if member.health == "ready" else _UNREADY_POLL_SECONDS)

    async def _watch(self) -> None:
        """Break the calls of each worker that has neither answered a poll nor sent a byte for too long."""
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            for member in self._polls.values():
                member.silence += 1
                if member.descriptor is None or member.silence == 1:
                    continue
                before = member.received
                member.received = self._upstream.calls.received(member.listing.url, member.descriptor.boot_id)
                if member.received > before:
                    member.silence = 1
                elif member.silence > (LOST_BEATS_NOT_LISTENING if member.refuses else LOST_BEATS):
                    problem = "has gone silent"
                    if member.health == "ready":
                        self._lose(member, problem)
                    self._sever(member, member.descriptor, problem)

    def _sever(self, member: Member, process: Descriptor, why: str) -> None:
        if count := self._upstream.calls.sever(member.listing.url, process.boot_id):
            log.warning("%s %s, so its %d open calls are broken", member, why, count)

    def _accept(self, member: Member, descriptor: Descriptor) -> None:
        was, before = member.health, member.descriptor
        member.answered(descriptor)
        if was == "ready" and before == descriptor:
            return
        restarted = before is not None and before.boot_id != descriptor.boot_id
        if before and restarted:
            self._sever(member, before, "has restarted")
        log.info("%s is %s%s", member, member.state, " after a restart" if restarted else "")
        self._name_model()
        workers = self.snapshot()
        if len({worker.descriptor.role for worker in workers}) == 2 and place_pair(workers) is None:
            log.error("%s", self.why_no_pair())

    def _lose(self, member: Member, problem: str) -> None:
        if member.state == "ready":
            log.warning("%s %s, and leaves rotation", member, problem)
        member.health = "starting" if member.descriptor is None else "down"
        member.problem = problem

    def _reject(self, member: Member, problem: str) -> None:
        if member.problem != problem or member.health == "ready":
            log.error("%s %s", member, problem)
        member.health, member.problem = "misconfigured", problem

    def _name_model(self) -> None:
        served = [worker.model for worker in self.snapshot()]
        if served and self.model_name not in served:
            self.model_name = served[0]


def _descriptor(role: Role, answer: Answer) -> Descriptor | str:
    """The descriptor in an answer, or what is wrong and how to cure it."""
    if answer.status == 403:
        return f"refused the router's secret; set the same {SECRET_VARIABLE} for both"
    if answer.status != 200:
        return f"answered {answer.status} for its descriptor; start it with `kvbaton {role}`"
    try:
        descriptor = msgspec.json.decode(answer.body, type=Descriptor)
    except ValueError as error:
        return f"sent a descriptor that cannot be read ({error}); run the same kvbaton version on both"
    if descriptor.role != role:
        return f"is a {descriptor.role} worker; list it under {descriptor.role}, not {role}"
    if not descriptor.endpoints:
        return "sent a descriptor with no data-parallel rank; run the same kvbaton version on both"
    return descriptor
