"""Times requests for `speeds.py`, and plans each one by what it has learnt.

No request waits for a measurement: receipts are fetched in tasks of their own, and only for a sample. A
hand-over's fixed cost and a decode step are hidden in real requests behind queues, the wire and unstreamed
answers, so a tiny request of the router's own measures those.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable
from contextlib import ExitStack, asynccontextmanager, suppress
from contextvars import Context
from dataclasses import dataclass

from kvbaton.protocol.prefixes import Prompt
from kvbaton.protocol.transfer import Codec, codecs_of
from kvbaton.router.answering import probe
from kvbaton.router.answering.faults import AttemptError, LegRefusedError
from kvbaton.router.answering.handover import Handover, Handovers
from kvbaton.router.answering.prefill_leg import PrefillLeg
from kvbaton.router.errors import WorkerError
from kvbaton.router.formats import legs, rewrite
from kvbaton.router.formats.body import field
from kvbaton.router.policy.placement import Pair, Worker
from kvbaton.router.policy.speeds import TELLING_TOKENS, TINY_TOKENS, Plan, Process, Speeds, process
from kvbaton.router.policy.split import Forced
from kvbaton.router.workers.upstream import Answer

log = logging.getLogger(__name__)

# In each round, one request of each kind is sampled, and no more than so many in all.
ROUND_SECONDS, SAMPLES = 1.0, 16
# Between a decode worker's tiny requests, which only follow its real ones. Its first few do not wait.
TINY_SECONDS, EAGER_TINIES = 10.0, 3
_TINY_DEADLINE_SECONDS = 60.0
_TINY = Prompt(TINY_TOKENS)


@dataclass(slots=True)
class _Tinies:
    count: int = 0
    due: float = -math.inf


class Meter:
    def __init__(
        self,
        handovers: Handovers,
        *,
        split: bool,
        codec: bool,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`split` and `codec` say which are for it to choose. Else the codec is that of `handovers`."""
        self.speeds = Speeds()
        self.chooses_route = split
        self.clock = clock
        self._handovers, self._fleet = handovers, handovers.fleet
        self._codec: Codec | None = None if codec else handovers.codec
        self._fixed = None if split or codec else Plan(True, handovers.codec, "always")
        self._sampled: set[Hashable] = set()
        self._round_ends = -math.inf
        self._tinies: dict[Process, _Tinies] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def codecs(self) -> tuple[Codec, ...]:
        """All that it may choose."""
        return codecs_of(self._codec or "auto")

    @asynccontextmanager
    async def measuring(self) -> AsyncIterator[None]:
        """Its tasks end with this block."""
        try:
            yield
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def plan(self, pair: Pair, alone: Worker, request: legs.Request) -> Plan:
        """Between `pair` and running whole on the decode rank `alone`."""
        streamed = field(request.fields, "stream") is True
        return self.speeds.plan(pair, alone, self._codec, streamed, self.clock())

    def plan_split(self, pair: Pair, why: Forced) -> Plan:
        return self._fixed or self.speeds.plan_split(pair, self._codec, why, self.clock())

    def handed_over(self, pair: Pair, plan: Plan, handover: Handover, began: float) -> None:
        """Call it at decode's first result."""
        if self._fixed and (len(self._fleet.members) <= 2 or pair.decode.uncached < TELLING_TOKENS):
            return  # only links can be chosen between, and this says nothing of that
        now, prefill = self.clock(), pair.prefill
        kind = prefill.id, pair.decode.id, prefill.uncached.bit_length(), not prefill.backlog, plan.alone
        if prefill.prompt.tokens and self._samples(kind, now):
            self._spawn(self._sample(pair, plan, handover, now - began))
        self._follow(pair, now)

    def ran_whole(self, pair: Pair, worker: Worker, plan: Plan, answer: Answer, began: float) -> None:
        """Call it at the first result of a request that was planned so. `pair` is the way it did not go."""
        now, tokens = self.clock(), worker.uncached
        telling = answer.stream and plan.alone and tokens >= TELLING_TOKENS
        if telling and self._samples((worker.id, tokens.bit_length()), now):
            self.speeds.computed(worker, tokens, now - began, now)
        self._follow(pair, now)

    def _samples(self, kind: Hashable, now: float) -> bool:
        if now >= self._round_ends:
            self._round_ends = now + ROUND_SECONDS
            self._sampled.clear()
            members = self._fleet.members.values()
            living = {(member.id, member.descriptor.boot_id) for member in members if member.descriptor}
            self.speeds.keep(living, now)
            self._tinies = {name: tinies for name, tinies in self._tinies.items() if name in living}
        if kind in self._sampled or len(self._sampled) >= SAMPLES:
            return False
        self._sampled.add(kind)
        return True

    async def _sample(self, pair: Pair, plan: Plan, handover: Handover, first: float) -> None:
        computing = await self._time_prefill(handover.prefill)
        if pair.decode.descriptor.compatibility.is_upstream:
            return  # it keeps no receipts
        if receipt := await self._handovers.upstream.receipt(pair.decode, handover.transfer_id):
            tail = (
                first - computing if computing and handover.decode.stream and first > 2 * computing else None
            )
            self.speeds.carried(pair, plan, receipt, tail, self.clock())
            if computing and handover.decode.stream and plan.alone and pair.decode.uncached < TELLING_TOKENS:
                self.speeds.handed_over(pair.decode, first - computing - receipt.wire_seconds, self.clock())

    async def _time_prefill(self, leg: PrefillLeg) -> float | None:
        await leg.ended()
        if leg.answer is None:
            return None
        tokens = _computed(leg.worker, leg.answer.body)
        self.speeds.computed(leg.worker, tokens, leg.seconds, self.clock(), behind=leg.worker.backlog)
        return leg.seconds

    def _follow(self, pair: Pair, now: float) -> None:
        if not (self.chooses_route and pair.decode.descriptor.runs_whole):
            return
        tinies = self._tinies.setdefault(process(pair.decode), _Tinies())
        if now >= tinies.due and not self._fleet.is_deterministic():
            tinies.due = math.inf
            self._spawn(self._tiny(pair, tinies))

    async def _tiny(self, pair: Pair, tinies: _Tinies) -> None:
        pause = TINY_SECONDS
        try:
            async with asyncio.timeout(_TINY_DEADLINE_SECONDS):
                sent = await self._time_tiny(pair)
            tinies.count += sent
            if not sent or tinies.count < EAGER_TINIES:
                pause = 0
        except (AttemptError, LegRefusedError, WorkerError, TimeoutError) as error:
            log.info("A request that times %s failed: %r", pair.decode.id, error)
        finally:
            tinies.due = self.clock() + pause

    async def _time_tiny(self, pair: Pair) -> bool:
        """False if it would have timed a queue, and so sent nothing."""
        prefill, decode = self._now(pair.prefill), self._now(pair.decode)
        if not (prefill and decode) or decode.inflight >= decode.descriptor.seats:
            return False
        if not self.speeds.is_quiet(pair, self.clock()):
            return False
        request = probe.one_token(probe.prompt(decode.descriptor.vocab_size, TINY_TOKENS + 1))
        with ExitStack() as scope:
            began = self.clock()
            handover = await self._handovers.attempt(Pair(prefill, decode), request, scope)
            first = self.clock() - began
        if (computing := await self._time_prefill(handover.prefill)) is not None:
            self.speeds.handed_over(decode, first - computing, self.clock())
        if self._now(decode) and self.speeds.is_quiet(pair, began := self.clock()):
            with ExitStack() as scope:
                answer = await self._handovers.upstream.generate(decode, request, legs.whole(request), scope)
            if answer.code == 200:
                self.speeds.computed(decode, TINY_TOKENS, self.clock() - began, self.clock())
        return True

    def _now(self, worker: Worker) -> Worker | None:
        """The same rank as it is now, for a tiny prompt."""
        trusted = self._fleet.is_trusted(worker)
        return self._fleet.members[worker.id].ranks(_TINY)[worker.rank] if trusted else None

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work, context=Context())  # so that its lines name no client's request
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _computed(prefill: Worker, reply: bytes) -> int:
    """The tokens that it really lacked, on the scale of the router's own count, which may be an estimate."""
    with suppress(ValueError, LookupError, TypeError, ZeroDivisionError):
        cached = (rewrite.details_of(reply) or {})["cached_tokens"]
        return round(prefill.prompt.tokens * float(1 - cached / rewrite.prompt_tokens_of(reply)))
    return prefill.uncached
