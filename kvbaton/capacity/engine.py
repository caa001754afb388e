"""A model of one data-parallel rank of vLLM: first come first served, chunked prefill, and batched decode."""

import heapq
import itertools
import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvbaton.capacity.cache import Cache
from kvbaton.capacity.costs import Costs, pairs


@dataclass(frozen=True)
class Profile:
    """One kind of engine."""

    costs: Costs
    cache_tokens: int
    chunk: int = 8192  # the tokens of one step: --max-num-batched-tokens
    seats: int = 256  # --max-num-seqs


class Clock:
    """Simulated time, in seconds."""

    def __init__(self) -> None:
        self.now = 0.0
        # A heap. With `sched`, which locks and sleeps at each event, a replay takes much longer.
        self._events: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = []
        self._order, self._stopped = itertools.count(), False

    def at(self, moment: float, action: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._events, (moment, next(self._order), action, arguments))

    def run(self) -> None:
        while self._events and not self._stopped:
            moment, _, action, arguments = heapq.heappop(self._events)
            if moment > self.now:
                self.now = moment
            action(*arguments)

    def stop(self) -> None:
        self._stopped = True


def _nothing() -> None:
    pass


@dataclass(slots=True)
class Job:
    """One request on one engine. Its blocks are held until its owner calls `Engine.release`."""

    tokens: int
    answer: int  # at least 1
    blocks: Sequence[int]
    receives: bool = False  # it waits for `Engine.received`, and then computes only its last token
    on_admitted: Callable[[], None] = _nothing
    on_first: Callable[[], None] = _nothing
    on_last: Callable[[], None] = _nothing
    cached: int = 0  # tokens
    computed: int = 0
    longest_gap: float = 0  # seconds, once it has ended


class Engine:
    """A request is given room for its whole answer, so none is ever preempted."""

    def __init__(
        self, clock: Clock, profile: Profile, block_tokens: int, on_change: Callable[[], None]
    ) -> None:
        self.cache = Cache(profile.cache_tokens // block_tokens)
        self.busy = 0.0  # seconds in steps
        # Counts since its start, as a real engine reports them. All but the first are of tokens.
        self.steps = self.computed = self.cached = self.received_tokens = self.generated = 0
        self._clock, self._profile, self._block, self._on_change = clock, profile, block_tokens, on_change
        self._waiting: deque[Job] = deque()
        self._loads: deque[Job] = deque()  # those that wait for room to receive into
        self._computing: deque[Job] = deque()
        self._decoding: list[tuple[int, int, Job]] = []  # a heap, by the step that ends each
        self._seated = self._context = 0
        self._order = itertools.count()
        self._stretch: _Stretch | None = None
        self._slowest: list[tuple[int, float]] = []  # each step that was longer than all since, and its time

    @property
    def room(self) -> int:
        """Tokens of cache, once the loads that wait have theirs."""
        return (self.cache.free - sum(map(self._size, self._loads))) * self._block

    @property
    def running(self) -> int:
        return self._seated

    @property
    def waiting(self) -> int:
        return len(self._waiting) + len(self._loads)

    def submit(self, job: Job) -> None:
        (self._loads if job.receives else self._waiting).append(job)
        self._on_change()
        self._wake()

    def received(self, job: Job) -> None:
        self._fill(job)
        job.computed = job.tokens - 1
        self.received_tokens += job.computed - job.cached
        self._computing.append(job)
        self._wake()

    def release(self, job: Job) -> None:
        full = (job.tokens + job.answer - 1) // self._block
        self.cache.release(job.blocks, full - len(job.blocks), self._size(job) - full)
        self._on_change()
        if self._waiting or self._loads:
            self._wake()

    def _size(self, job: Job) -> int:
        return math.ceil((job.tokens + job.answer - 1) / self._block)

    def _admit(self, queue: deque[Job]) -> Job | None:
        if not queue or self._seated >= self._profile.seats:
            return None
        job = queue[0]
        # The last token is always computed, for its logits.
        hits = min(self.cache.hits(job.blocks), (job.tokens - 1) // self._block)
        if not self.cache.take(job.blocks[:hits], self._size(job) - hits):
            return None
        self._seated += 1
        job.cached = job.computed = hits * self._block
        self.cached += job.cached
        self._on_change()
        self._clock.at(self._clock.now, job.on_admitted)
        return queue.popleft()

    def _fill(self, job: Job) -> None:
        self.cache.name(job.blocks[job.cached // self._block :])
        self._on_change()

    def _wake(self) -> None:
        """Schedule again, as soon as the step that is under way has ended."""
        if (stretch := self._stretch) is None:
            self._begin()
        elif (steps := int((self._clock.now - stretch.began) / stretch.each) + 1) < stretch.steps:
            self._run(_Stretch(stretch.began, stretch.each, steps, ()))

    def _begin(self) -> None:
        while self._admit(self._loads):
            pass
        costs, answers = self._profile.costs, len(self._decoding)
        each = costs.step + costs.sequence * answers + costs.context * self._context
        budget, ending = self._profile.chunk - answers, []
        computes = 0
        while budget > 0:
            if not self._computing:
                if (job := self._admit(self._waiting)) is None:
                    break
                self._fill(job)  # no later request is scheduled before all of this one is
                self._computing.append(job)
            job = self._computing[0]
            tokens = min(budget, job.tokens - job.computed)
            each += costs.token * tokens + costs.pair * pairs(job.computed, tokens)
            budget -= tokens
            computes += tokens
            job.computed += tokens
            if job.computed == job.tokens:
                ending.append(self._computing.popleft())
        if computes or answers:
            steps = 1 if computes else self._decoding[0][0] - self.steps
            each += costs.context * answers * (steps - 1) / 2
            self._run(_Stretch(self._clock.now, max(each, 1e-9), steps, ending, computes))

    def _run(self, stretch: "_Stretch") -> None:
        self._stretch = stretch
        self._clock.at(stretch.began + stretch.each * stretch.steps, self._end, stretch)

    def _end(self, stretch: "_Stretch") -> None:
        if stretch is not self._stretch:
            return  # it was cut short
        self.busy += stretch.each * stretch.steps
        self.steps += stretch.steps
        self.computed += stretch.computes
        self.generated += len(self._decoding) * stretch.steps + len(stretch.ending)
        self._context += len(self._decoding) * stretch.steps
        while self._slowest and self._slowest[-1][1] <= stretch.each:
            self._slowest.pop()
        self._slowest.append((self.steps, stretch.each))
        for job in stretch.ending:
            self._context += job.tokens + 1
            heapq.heappush(self._decoding, (self.steps + job.answer - 1, next(self._order), job))
            job.on_first()
        while self._decoding and self._decoding[0][0] <= self.steps:
            job = heapq.heappop(self._decoding)[2]
            self._context -= job.tokens + job.answer
            self._seated -= 1
            if job.answer > 1:
                job.longest_gap = self._slowest[bisect_left(self._slowest, (self.steps - job.answer + 2,))][1]
            job.on_last()
        self._stretch = None
        self._begin()


@dataclass(frozen=True, slots=True)
class _Stretch:
    """Steps with the same batch. They are one event, which is what makes long answers cheap to simulate."""

    began: float
    each: float  # seconds
    steps: int
    ending: Sequence[Job]  # whose prompts it completes
    computes: int = 0  # prompt tokens
