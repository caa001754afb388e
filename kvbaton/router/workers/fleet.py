"""The router's view of its workers: who they are, whether they answer, and how busy they are."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager

import msgspec

from kvbaton.protocol.descriptor import Descriptor, Role, difference
from kvbaton.protocol.prefixes import UNKNOWN, Prompt
from kvbaton.protocol.routes import DESCRIPTOR_PATH, SECRET_VARIABLE
from kvbaton.router.errors import LateError, NotListeningError, WorkerError
from kvbaton.router.policy.index import PrefixIndex
from kvbaton.router.policy.load import Claim
from kvbaton.router.policy.placement import Worker, place_pair
from kvbaton.router.workers.census import Census
from kvbaton.router.workers.feed import Feeds
from kvbaton.router.workers.links import Links
from kvbaton.router.workers.member import Member
from kvbaton.router.workers.roster import Listing
from kvbaton.router.workers.upstream import Answer, Upstream

log = logging.getLogger(__name__)

_READY_POLL_SECONDS = 1.0
_UNREADY_POLL_SECONDS = 0.2

# Silence is counted in beats and not by the clock, so a router that was itself frozen blames nobody.
_BEAT_SECONDS = 1.0
DOUBTED_BEATS = 3  # it is the last choice
DOWN_BEATS = 15  # it leaves rotation
LOST_BEATS = 20  # its calls are broken
# A server that has closed its listener may be finishing answers. Had it died, its calls would have broken.
LOST_BEATS_NOT_LISTENING = 120
_SILENT = "has gone silent"


class Fleet:
    def __init__(self, upstream: Upstream, secret: bytes) -> None:
        self.members: dict[str, Member] = {}
        self.enrolled = False  # whether it has been told who its members are
        self.model_name = ""  # one that is served, or the last that was
        self.links = Links()
        self.index = PrefixIndex()
        self.census = Census(lambda: self.members.values(), upstream)
        self._feeds = Feeds(self.index, secret)
        self._upstream = upstream
        upstream.on_break = self.doubt
        self._turns = itertools.count(1)
        self._polls: dict[asyncio.Task[None], Member] = {}  # also of those that left with requests open
        self._checks: set[asyncio.Task[None]] = set()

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
            self._feeds.drop(member)
            if member.poll and not member.inflight:
                member.poll.cancel()
        self._name_model()

    def snapshot(self, prompt: Prompt = UNKNOWN) -> list[Worker]:
        """The ranks of the workers in rotation."""
        members, held = self.members.values(), self.index.held(prompt)
        return [rank for member in members if not member.hold for rank in member.ranks(prompt, held)]

    def in_rotation(self, worker: Worker) -> bool:
        """Whether a worker from an earlier snapshot takes traffic, and has not restarted or been replaced."""
        member = self._member(worker)
        return member is not None and member.state == "ready"

    def is_deterministic(self) -> bool:
        """Whether any worker that is not held back was started so, even one that is down now."""
        described = (member.descriptor for member in self.members.values() if not member.listing.hold)
        return any(each and each.compatibility.deterministic for each in described)

    def reaches_all(self) -> bool:
        """Whether every worker that may take traffic does, so that no other router could do better."""
        return self.enrolled and all(m.health == "ready" or m.hold for m in self.members.values())

    def stranded(self) -> int:
        """The requests on decode workers that take no more, such as those that drain or have left."""
        decodes = (member for member in self._polls.values() if member.role == "decode")
        return sum(m.inflight for m in decodes if m.state != "ready" or self.members.get(m.id) is not m)

    def claim(self, worker: Worker, scope: ExitStack, *, computes: bool) -> Claim:
        """Count one request against a rank until `scope` closes. Call it on placing."""
        load = self.members[worker.id].loads[worker.rank]
        claim = Claim(load, next(self._turns), worker.uncached, computes=computes)
        scope.callback(claim.close)
        if worker.prompt.digests and worker.descriptor.prefixes != "none":
            ended = self.index.expect((worker.id, worker.rank), worker.prompt)
            scope.callback(lambda: ended(claim.has_result))
        return claim

    def unreachable(self, worker: Worker) -> None:
        """Leave it out until it answers a poll. Having no load, it would draw every request until then."""
        if self.in_rotation(worker):
            self._lose(self.members[worker.id], "took no connection")

    def doubt(self, worker: Worker) -> None:
        """Make it the last choice until it answers a poll. One broken call is too little to leave it out."""
        if member := self._member(worker):
            member.doubted = True

    def served(self, *workers: Worker) -> None:
        for member in filter(None, map(self._member, workers)):
            member.served()

    def strike(self, *workers: Worker) -> None:
        for member in filter(None, map(self._member, workers)):
            member.strikes += 1

    def is_trusted(self, worker: Worker) -> bool:
        return self.in_rotation(worker) and not self.members[worker.id].doubted

    def answers(self, worker: Worker) -> bool:
        """Like `in_rotation`, but true of one that is only held out of it."""
        member = self._member(worker)
        return member is not None and member.health == "ready"

    def has_ended(self, worker: Worker) -> bool:
        """Whether its port is closed, or another process has it."""
        member = self.members.get(worker.id)
        return member is not None and (member.refuses or not member.is_still(worker))

    def is_leaving(self, worker: Worker) -> bool:
        member = self._member(worker)
        return member is not None and member.leaving

    def is_missing(self, name: str) -> bool:
        """Whether the worker with this id is down or in doubt, though nobody has told it to stop."""
        member = self.members.get(name)
        return member is not None and not member.leaving and (member.doubted or member.health != "ready")

    async def check(self, names: Iterable[str], seconds: float | None = None) -> None:
        """Poll these workers now, unless they are known to be down. Those who ask at once share a call."""
        checks = []
        for member in filter(None, map(self.members.get, names)):
            if member.health == "ready":
                if member.check is None or member.check.done():
                    member.check = asyncio.create_task(self.refresh(member))
                    self._checks.add(member.check)
                    member.check.add_done_callback(self._checks.discard)
                checks.append(member.check)
        if checks:
            await asyncio.wait(checks, timeout=seconds)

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
        async with self._feeds, self.census:
            watch = asyncio.create_task(self._watch())
            try:
                yield
            finally:
                tasks = (watch, *self._polls, *self._checks)
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def refresh(self, member: Member) -> None:
        try:
            answer = await self._upstream.call("GET", member.listing.url + DESCRIPTOR_PATH)
        except WorkerError as error:
            member.refuses = isinstance(error, NotListeningError)
            # It may be the router that was late, so only the beats can tell that a worker is.
            if not (isinstance(error, LateError) and member.health == "ready"):
                self._lose(member, str(error))
            return
        member.refuses = False
        if answer.status >= 500:
            self._lose(member, f"answered {answer.status}")
        elif isinstance(found := _descriptor(member.role, answer), str):
            self._reject(member, found)
        else:
            self._accept(member, found)

    def beat(self) -> None:
        """Act on each worker that has neither answered a poll nor sent an event for too long."""
        for member in self._polls.values():
            if (process := member.descriptor) is None:
                continue
            heard = self._upstream.calls.take_heard(member.listing.url, process.boot_id)
            member.silence = 0 if heard else member.silence + 1
            member.quiet = 0 if heard else member.quiet + bool(member.inflight)
            if member.silence > DOUBTED_BEATS:
                member.doubted = True
            if member.silence > DOWN_BEATS and member.health == "ready":
                self._lose(member, _SILENT)
            if member.silence > (LOST_BEATS_NOT_LISTENING if member.refuses else LOST_BEATS):
                self._sever(member, process, _SILENT)

    def _member(self, worker: Worker) -> Member | None:
        member = self.members.get(worker.id)
        return member if member and member.is_still(worker) else None

    async def _poll(self, member: Member) -> None:
        while self.members.get(member.id) is member or member.inflight:
            await self.refresh(member)
            await asyncio.sleep(_READY_POLL_SECONDS if member.health == "ready" else _UNREADY_POLL_SECONDS)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            self.beat()

    def _sever(self, member: Member, process: Descriptor, why: str) -> None:
        if count := self._upstream.calls.sever(member.listing.url, process.boot_id, why):
            log.warning("%s %s, so its %d open calls are broken", member, why, count)

    def _accept(self, member: Member, descriptor: Descriptor) -> None:
        was, before = member.health, member.descriptor
        member.answered(descriptor)
        if self.members.get(member.id) is member:
            self._feeds.follow(member)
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
        elif len({worker.descriptor.compatibility.deterministic for worker in workers}) == 2:
            log.warning(
                "Only some workers are deterministic, and answers from the others are not reproducible"
            )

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
