"""The router's view of its workers: who they are, whether they answer, and how busy they are."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager

import msgspec

from kvbaton.protocol.descriptor import Descriptor, Role, difference
from kvbaton.protocol.routes import DESCRIPTOR_PATH, SECRET_VARIABLE
from kvbaton.router.errors import WorkerError
from kvbaton.router.member import Member
from kvbaton.router.placement import Worker, place_pair
from kvbaton.router.roster import Listing
from kvbaton.router.upstream import Answer, Upstream

log = logging.getLogger(__name__)

_READY_POLL_SECONDS = 1.0
_UNREADY_POLL_SECONDS = 0.2


class Fleet:
    def __init__(self, upstream: Upstream) -> None:
        self.members: dict[str, Member] = {}
        self.enrolled = False  # whether it has been told who its members are
        self.model_name = ""  # one that is served, or the last that was
        self._upstream = upstream
        self._turns = itertools.count(1)
        self._polls: set[asyncio.Task[None]] = set()

    def enrol(self, listings: Iterable[Listing]) -> None:
        """Make these the members. Requests on one that leaves hold their own connections, and go on."""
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
                self._polls.add(member.poll)
                member.poll.add_done_callback(self._polls.discard)
            self.members[listing.id] = member
        for member in before.values():
            log.info("%s has left", member)
            if member.poll:
                member.poll.cancel()
        self._name_model()

    def snapshot(self) -> list[Worker]:
        """The workers in rotation."""
        members = self.members.values()
        return [worker for member in members if not member.hold and (worker := member.worker())]

    def in_rotation(self, worker: Worker) -> bool:
        """Whether a worker from an earlier snapshot takes traffic, and has not restarted or been replaced."""
        member = self.members.get(worker.id)
        if member is None or member.state != "ready":
            return False
        return member.listing.url == worker.url and member.descriptor == worker.descriptor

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
        try:
            yield
        finally:
            for task in self._polls:
                task.cancel()
            await asyncio.gather(*self._polls, return_exceptions=True)

    async def refresh(self, member: Member) -> None:
        try:
            answer = await self._upstream.call("GET", member.listing.url + DESCRIPTOR_PATH)
        except WorkerError as error:
            self._lose(member, str(error))
            return
        if answer.status >= 500:
            self._lose(member, f"answered {answer.status}")
        elif isinstance(found := _descriptor(member.role, answer), str):
            self._reject(member, found)
        else:
            self._accept(member, found)

    async def _poll(self, member: Member) -> None:
        while True:
            await self.refresh(member)
            await asyncio.sleep(_READY_POLL_SECONDS if member.health == "ready" else _UNREADY_POLL_SECONDS)

    def _accept(self, member: Member, descriptor: Descriptor) -> None:
        if member.health == "ready" and member.descriptor == descriptor:
            return
        restarted = member.descriptor is not None and member.descriptor.boot_id != descriptor.boot_id
        member.answered(descriptor)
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
