"""What a router has measured of its workers and links, and what that says of the next request.

It reads no clock and makes no call: `meter.py` does, and `split.py` chooses.
"""

import math
from bisect import bisect, insort
from collections import defaultdict, deque
from collections.abc import Callable, Set
from dataclasses import dataclass, field

import msgspec

from kvbaton.protocol.transfer import Codec, Receipt
from kvbaton.router.policy import split
from kvbaton.router.policy.curve import Curve
from kvbaton.router.policy.placement import Link, Pair, Worker
from kvbaton.router.policy.split import Choice, Forced, Split, Streak, Transfer, Whole

# A prompt that costs no more than the step that it is in.
TINY_TOKENS = 4
# With fewer, a time is mostly latency and noise, and says little of a link's speed or an engine's.
TELLING_TOKENS = 128
MAX_LINKS = 4096  # beyond these, the one that was measured longest ago is forgotten
# A link's speed can change. What it did at other sizes counts for this long after a newer measurement.
_LINK_SECONDS = 60.0
# A slow link is avoided, and so not measured. After this long it is taken to be as good as any.
_SHUN_SECONDS = 120.0
_PACE_ARRIVALS = 5  # the latest on a rank, which tell how soon more will come

Process = tuple[str, str]  # a worker's id and boot id: a restart gives a clean record


def process(worker: Worker) -> Process:
    return worker.id, worker.descriptor.boot_id


@dataclass(slots=True)
class _Queue:
    """Work whose progress cannot be seen. It drains as expected, or sooner if its requests end sooner."""

    until: float = -math.inf
    owed: float = 0.0
    requests: int = 0

    def wait(self, now: float) -> float:
        return max(0.0, min(self.until - now, self.owed))

    def add(self, seconds: float, now: float) -> Callable[[], None]:
        self.until = now + self.wait(now) + seconds
        self.owed += seconds
        self.requests += 1

        def done() -> None:
            self.requests -= 1
            self.owed = self.owed - seconds if self.requests else 0.0

        return done


@dataclass(slots=True)
class _Rank:
    """What is expected of one decode rank. Its `Load` cannot say, as unstreamed answers show no progress."""

    queue: _Queue = field(default_factory=_Queue)  # of prompts that it runs whole
    arrivals: list[float] = field(default_factory=list)  # when each hand-over to it should end, in order
    asked: deque[float] = field(default_factory=lambda: deque(maxlen=_PACE_ARRIVALS))  # when requests came


@dataclass(slots=True)
class _Engine:
    pace: Curve = field(default_factory=Curve)  # seconds to the first token, by tokens computed
    warm: bool = False  # an engine's first request is slow
    # The rest are a decode worker's.
    handover: Curve = field(default_factory=Curve)
    stall: Curve = field(default_factory=Curve)  # what a hand-over adds to other answers, by tokens
    raw: Curve = field(default_factory=Curve)  # bytes, by tokens: recurrent state and windows are not linear
    packed: Curve = field(default_factory=Curve)  # bytes under C8, by raw bytes
    packing: Curve = field(default_factory=Curve)  # seconds off the wire under C8, by raw bytes
    ranks: defaultdict[int, _Rank] = field(default_factory=lambda: defaultdict(_Rank))
    streaks: dict[int, Streak] = field(default_factory=dict)  # by prompts' size


@dataclass(slots=True)
class _Link:
    wire: Curve = field(default_factory=lambda: Curve(kept=3))  # seconds, by bytes
    queue: _Queue = field(default_factory=_Queue)


def _nothing() -> None:
    pass


class Plan(msgspec.Struct, frozen=True):
    splits: bool
    codec: Codec
    reason: str  # for a response header: words of `split.py`, and no client's text
    alone: bool = True  # no queue is expected on the link or at decode, so its times are its own
    close: Callable[[], None] = _nothing  # call it once: at the first result, or when the attempt fails


class Speeds:
    def __init__(self) -> None:
        self._engines: defaultdict[Process, _Engine] = defaultdict(_Engine)
        self._links: dict[tuple[Process, Process], _Link] = {}
        # By ids: a token's time on the wire over its time in prefill, and until when that stands.
        self._slow: dict[tuple[str, str], tuple[float, float]] = {}

    def __len__(self) -> int:
        """The workers and links that it knows of."""
        return len(self._engines) + len(self._links)

    def keep(self, living: Set[Process], now: float) -> None:
        """Forget all other workers."""
        for gone in self._engines.keys() - living:
            del self._engines[gone]
        self._links = {pair: link for pair, link in self._links.items() if living >= set(pair)}
        linked = {(prefill[0], decode[0]) for prefill, decode in self._links}
        self._slow = {ids: slow for ids, slow in self._slow.items() if now < slow[1] and ids in linked}

    # Measurements.

    def computed(self, worker: Worker, tokens: int, seconds: float, now: float, behind: int = 0) -> None:
        """From being asked to its first token, a rank computed `tokens`, and first those it was `behind`."""
        engine = self._engines[process(worker)]
        if not engine.warm:
            engine.warm = True
        elif behind <= TINY_TOKENS:
            engine.pace.add(tokens, seconds, now)
        elif not engine.pace.reaches(tokens):  # one that is never idle must be measured too
            engine.pace.add(behind + tokens, seconds, now)

    def handed_over(self, decode: Worker, seconds: float, now: float) -> None:
        """With next to nothing to carry, decode's first token came so long after prefill's own."""
        self._engines[process(decode)].handover.add(1, seconds, now)

    def carried(self, pair: Pair, plan: Plan, receipt: Receipt, tail: float | None, now: float) -> None:
        """`tail` is the time from prefill's token to decode's, if prefill was too quick to hide the codec."""
        if receipt.failure or not (receipt.wire_bytes and receipt.raw_bytes and receipt.wire_seconds):
            return
        decode = self._engines[process(pair.decode)]
        decode.raw.add(pair.decode.uncached, receipt.raw_bytes, now)
        if receipt.stall_seconds is not None:
            decode.stall.add(pair.decode.uncached, receipt.stall_seconds, now)
        if plan.codec == "c8":
            decode.packed.add(receipt.raw_bytes, receipt.wire_bytes, now)
            if tail is not None and plan.alone:
                decode.packing.add(receipt.raw_bytes, tail - receipt.wire_seconds, now)
        key = process(pair.prefill), process(pair.decode)
        known = self._links.pop(key, None)
        link = self._links[key] = _Link() if known is None else known
        if len(self._links) > MAX_LINKS:
            del self._links[next(iter(self._links))]
        if known is None:  # a pair's first transfer includes connecting
            return
        if not plan.alone and 0 < link.wire.at(receipt.wire_bytes) < receipt.wire_seconds:
            return  # it shared the link, so only a quicker time is news
        link.wire.add(receipt.wire_bytes, receipt.wire_seconds, now)
        link.wire.forget(now - _LINK_SECONDS)
        if pair.decode.uncached < TELLING_TOKENS:
            return
        wire = link.wire.rate * decode.raw.rate * receipt.wire_bytes / receipt.raw_bytes
        prefill, ids = self._engines[key[0]].pace.rate, (pair.prefill.id, pair.decode.id)
        if prefill and split.FAR * wire > prefill:
            self._slow[ids] = wire / prefill, now + _SHUN_SECONDS
        else:
            self._slow.pop(ids, None)

    # What follows from them.

    @property
    def link(self) -> Link | None:
        """For `place_pair`. None while every link far outruns prefill."""
        return self._link_tokens if self._slow else None

    def _link_tokens(self, prefill: Worker, decode: Worker) -> float:
        slow = self._slow.get((prefill.id, decode.id))
        return max(0.0, slow[0] * decode.uncached - prefill.uncached) if slow else 0.0

    def is_quiet(self, pair: Pair, now: float) -> bool:
        """Whether a request would find no queue at decode or on the link."""
        return not (self._rank(pair.decode).queue.wait(now) or self._transfer(pair, now).queue)

    def plan_split(self, pair: Pair, codec: Codec | None, why: Forced, now: float) -> Plan:
        """For a request that is split in any case. A `codec` of None is for this to choose."""
        plan, by_pair = self._by_pair(pair, codec, now)
        return self._take(pair, plan, by_pair, why, now)

    def plan(self, pair: Pair, alone: Worker, codec: Codec | None, streamed: bool, now: float) -> Plan:
        """Choose between `pair` and the decode rank `alone`, and expect the request to go that way."""
        plan, by_pair = self._by_pair(pair, codec, now)
        whole = self._by_decode(pair.prefill, alone, now)
        if whole is None:
            return self._take(pair, plan, by_pair, "unmeasured", now)
        choice = split.choose_route(by_pair, whole)
        streaks, size = self._engines[process(alone)].streaks, alone.uncached.bit_length() // 2
        streak = streaks.get(size)
        if streak is None or streak.splits != choice.splits:
            streak = streaks[size] = Streak(choice.splits, now)
        # Nothing would be learnt from a whole answer that shows no first token, or from a short prompt's.
        telling = streamed and alone.uncached >= TELLING_TOKENS
        if (telling or not choice.splits) and split.is_worth_measuring(streak, by_pair, whole, now):
            choice = Choice(not choice.splits, "measuring")
            del streaks[size]
        streak.count += 1
        if choice.splits:
            return self._take(pair, plan, by_pair, choice.why, now)
        return Plan(
            False, plan.codec, choice.why, not whole.queue, self._rank(alone).queue.add(whole.stall, now)
        )

    def _take(self, pair: Pair, plan: Plan, expected: Split, why: str, now: float) -> Plan:
        link = self._links.get((process(pair.prefill), process(pair.decode)))
        close = link.queue.add(expected.wire - link.queue.wait(now), now) if link else _nothing
        arrivals = self._rank(pair.decode).arrivals
        del arrivals[: bisect(arrivals, now)]
        insort(arrivals, now + expected.seconds)
        del arrivals[: -pair.decode.inflight - 1]  # the others have ended early, or their clients have left
        return Plan(True, plan.codec, f"{why}, {plan.reason}" if plan.reason else why, plan.alone, close)

    def _by_pair(self, pair: Pair, codec: Codec | None, now: float) -> tuple[Plan, Split]:
        prefill, decode = pair.prefill, pair.decode
        transfer, why = self._transfer(pair, now), ""
        if codec is None and decode.descriptor.compatibility.is_upstream:
            codec = "none"
        elif codec is None:
            codec, why = split.choose_codec(transfer, decode.descriptor)
        pace, engine = self._pace(prefill, decode, prefill.uncached), self._engines[process(decode)]
        expected = Split(
            queue=_added(pace, prefill.backlog),
            prefill=self._step(prefill) + _added(pace, prefill.uncached),
            wire=transfer.queue + (transfer.packed if codec == "c8" else transfer.raw),
            decode_queue=self._rank(decode).queue.wait(now),
            handover=engine.handover.at(1),
            stall=engine.stall.at(decode.uncached) if engine.stall.reaches(decode.uncached) else 0.0,
        )
        return Plan(True, codec, why, not (transfer.queue or expected.decode_queue)), expected

    def _by_decode(self, prefill: Worker, decode: Worker, now: float) -> Whole | None:
        pace = self._pace(decode, prefill, decode.uncached)
        stall, rank = _added(pace, decode.uncached), self._rank(decode)
        # Those whose KV is still far off will not be held up.
        waiting = len(rank.arrivals) - bisect(rank.arrivals, now + stall / 2)
        streams = float(max(0, decode.inflight - waiting))
        # Those that come meanwhile wait for half of it. A burst says nothing of a time longer than itself.
        if rank.asked and stall:
            streams += len(rank.asked) * stall / max(stall, now - rank.asked[0]) / 2
        rank.asked.append(now)
        if not (decode.prompt.tokens and pace.reaches(decode.uncached)):
            return None
        cached = 2 * decode.uncached < prefill.uncached
        return Whole(rank.queue.wait(now), self._step(decode), stall, streams, cached)

    def _transfer(self, pair: Pair, now: float) -> Transfer:
        key = process(pair.prefill), process(pair.decode)
        if (link := self._links.get(key)) is None:
            return Transfer()
        decode = self._engines[key[1]]
        raw = round(decode.raw.at(pair.decode.uncached))
        packed = decode.packed.at(raw) if decode.packed else raw
        shrink = packed / raw if raw and decode.packed.reaches(raw) else 0.0
        feeds = (self._engines[key[0]].pace, pair.prefill.uncached), (decode.packing, raw)
        feed = max(curve.at(size) if curve.reaches(size) else 0.0 for curve, size in feeds)
        return Transfer(link.queue.wait(now), link.wire.at(raw), link.wire.at(packed), shrink, feed)

    def _pace(self, worker: Worker, peer: Worker, tokens: int) -> Curve:
        """Its own. Until it has been seen with such a prompt, that of its peer, which has the same model."""
        own, theirs = self._engines[process(worker)].pace, self._engines[process(peer)].pace
        return theirs if theirs.reaches(tokens) and not own.reaches(tokens) else own

    def _step(self, worker: Worker) -> float:
        return self._engines[process(worker)].pace.at(TINY_TOKENS)

    def _rank(self, decode: Worker) -> _Rank:
        return self._engines[process(decode)].ranks[decode.rank]


def _added(pace: Curve, tokens: int) -> float:
    """The seconds that so many tokens add to a step. Noise hides what a few add, so that is scaled down."""
    size = max(tokens, 2 * TELLING_TOKENS) if pace.reaches(2 * TELLING_TOKENS) else max(tokens, 1)
    return max(0.0, pace.at(size) - pace.at(TINY_TOKENS)) * tokens / size
