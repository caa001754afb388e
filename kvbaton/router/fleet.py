"""The router's view of its workers: who they are, whether they answer, and how busy they are."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Literal

import msgspec

from kvbaton.protocol.descriptor import Descriptor, Role, difference
from kvbaton.protocol.routes import DESCRIPTOR_PATH, SECRET_VARIABLE
from kvbaton.router.config import RouterConfig
from kvbaton.router.errors import WorkerError
from kvbaton.router.placement import Worker, place_pair
from kvbaton.router.upstream import Answer, Upstream

log = logging.getLogger(__name__)

_READY_POLL_SECONDS = 1.0
_UNREADY_POLL_SECONDS = 0.2

State = Literal["starting", "ready", "down", "misconfigured"]


@dataclass(slots=True)
class Member:
    """One configured address, and the last that was heard from it."""

    id: str
    role: Role
    url: str
    state: State = "starting"
    problem: str = "has not answered yet"  # why it is not ready
    descriptor: Descriptor | None = None
    inflight: int = 0  # belongs to requests: a poll or a restart never resets it
    last_turn: int = 0

    def worker(self) -> Worker | None:
        if self.state != "ready" or self.descriptor is None:
            return None
        return Worker(self.id, self.url, self.descriptor, self.inflight, self.last_turn)


class Fleet:
    def __init__(self, config: RouterConfig, upstream: Upstream) -> None:
        urls: dict[Role, tuple[str, ...]] = {"prefill": config.prefill, "decode": config.decode}
        members = [
            Member(f"{role}-{index}", role, url.rstrip("/"))
            for role in urls
            for index, url in enumerate(urls[role])
        ]
        self.members = {member.id: member for member in members}
        self.model_name = ""  # as the worker that became ready last gave it
        self._upstream = upstream
        self._turns = itertools.count(1)

    def snapshot(self) -> list[Worker]:
        return [worker for member in self.members.values() if (worker := member.worker())]

    @contextmanager
    def loading(self, worker: Worker) -> Iterator[None]:
        """Count one request against a worker for the length of the block."""
        member = self.members[worker.id]
        member.inflight += 1
        member.last_turn = next(self._turns)
        try:
            yield
        finally:
            member.inflight -= 1

    def why_no_pair(self) -> str:
        ready = {worker.descriptor.role: worker for worker in self.snapshot()}
        for role in ("decode", "prefill"):
            if role not in ready:
                problems = [f"{m.id} {m.problem}" for m in self.members.values() if m.role == role]
                return f"no {role} worker is ready" + (f": {problems[0]}" if problems else "")
        prefill, decode = ready["prefill"], ready["decode"]
        differs = difference(prefill.descriptor.compatibility, decode.descriptor.compatibility)
        return f"{prefill.id} and {decode.id} cannot pair, since {differs}"

    @asynccontextmanager
    async def polling(self) -> AsyncIterator[None]:
        # A task each, so that a hung worker delays no other.
        tasks = [asyncio.create_task(self._poll(member)) for member in self.members.values()]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def refresh(self, member: Member) -> None:
        try:
            answer = await self._upstream.call("GET", member.url + DESCRIPTOR_PATH)
        except WorkerError as error:
            self._lose(member, str(error))
            return
        if answer.status >= 500:
            self._lose(member, f"answered {answer.status}")
        elif isinstance(found := _descriptor(member.role, answer), str):
            self._reject(member, found)
        else:
            self._admit(member, found)

    async def _poll(self, member: Member) -> None:
        while True:
            await self.refresh(member)
            await asyncio.sleep(_READY_POLL_SECONDS if member.state == "ready" else _UNREADY_POLL_SECONDS)

    def _admit(self, member: Member, descriptor: Descriptor) -> None:
        if member.state == "ready" and member.descriptor == descriptor:
            return
        restarted = member.descriptor is not None and member.descriptor.boot_id != descriptor.boot_id
        log.info("%s at %s is ready%s", member.id, member.url, " after a restart" if restarted else "")
        member.state, member.descriptor = "ready", descriptor
        self.model_name = descriptor.compatibility.model
        workers = self.snapshot()
        if len({worker.descriptor.role for worker in workers}) == 2 and place_pair(workers) is None:
            log.error("%s", self.why_no_pair())

    def _lose(self, member: Member, problem: str) -> None:
        if member.state == "ready":
            log.warning("%s at %s %s, and leaves rotation", member.id, member.url, problem)
        member.state = "starting" if member.descriptor is None else "down"
        member.problem = problem

    def _reject(self, member: Member, problem: str) -> None:
        if member.problem != problem or member.state == "ready":
            log.error("%s at %s %s", member.id, member.url, problem)
        member.state, member.problem = "misconfigured", problem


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
    return descriptor
