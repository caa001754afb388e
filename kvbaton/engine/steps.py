"""What one scheduler's steps compute, and how long they take. It reads no clock, and imports no vLLM.

vLLM's own metrics do not time steps, count a prompt only at its first token, stand still during a step, and
can be turned off. A speed needs work and time that were counted together.
"""

import threading
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

MILLION = 10**6  # reports hold whole numbers, so seconds and shares travel in millionths
# From 1 ms to 80 s. A quantile is then within a third of the truth, and the usual targets are bounds.
GAP_BOUNDS = tuple(
    round(digits * 10**power, 6) for power in range(-3, 2) for digits in (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
)


@dataclass(slots=True)
class _Track:
    request: Any
    received: int = 0
    begun: bool = False
    made: int = 0  # the tokens of its answer that have been counted
    last: float = 0.0  # when the latest came


@dataclass(slots=True)
class _Step:
    began: float
    batch: list[_Track]
    counts: Counter[str]


class Steps:
    """`figures` is for any thread, and the rest for the engine's.

    Steps end in the order that they began. Under asynchronous scheduling or a pipeline they overlap, and time
    is then counted once.
    """

    def __init__(self) -> None:
        self._tracks: dict[str, _Track] = {}
        self._open = deque[_Step](maxlen=256)  # bounded, should a scheduler of the user's never end one
        self._counts = Counter[str]()
        self._ended = 0.0  # of the last step that computed something
        self._goes_on = False  # from that step straight to the next, so the scheduler's time is work too
        self._lock = threading.Lock()

    def admit(self, request: Any) -> None:
        self._tracks[request.request_id] = _Track(request)

    def loads(self, request_id: str, tokens: int) -> None:
        """They count once the request runs, since the hand-over may fail."""
        if tokens and (track := self._tracks.get(request_id)):
            track.received = tokens

    def finish(self, request_id: str) -> None:
        self._tracks.pop(request_id, None)

    def begin(self, scheduled: Mapping[str, int], now: float) -> None:
        """Tokens by request id, before the requests' own counts include them."""
        step = _Step(self._ended if self._goes_on else now, [], Counter())
        for request_id, tokens in scheduled.items():
            if (track := self._tracks.get(request_id)) is None:
                continue
            step.batch.append(track)
            before = track.request.num_computed_tokens
            if (left := track.request.num_prompt_tokens - before) > 0:
                step.counts["computed_tokens"] += min(tokens, left)
            if not track.begun:
                track.begun, received = True, min(track.received, before)
                step.counts.update(requests=1, received_tokens=received, cached_tokens=before - received)
        self._goes_on = False
        with self._lock:
            self._open.append(step)

    def end(self, now: float) -> None:
        if not self._open:
            return
        step = self._open[0]
        if step.batch:
            _count_answers(step, now)
            step.counts.update(steps=1, busy=round((now - max(step.began, self._ended)) * MILLION))
        with self._lock:
            self._open.popleft()
            self._counts.update(step.counts)
            self._ended = now if step.batch else self._ended
        self._goes_on = bool(step.batch and self._tracks and not self._open)

    def figures(self, now: float) -> dict[str, int]:
        with self._lock:
            counts = dict(self._counts)
            began = next((max(step.began, self._ended) for step in self._open if step.batch), now)
        states = [track.request.status.name for track in list(self._tracks.values())]
        running = states.count("RUNNING")
        stepping = round(max(0.0, now - began) * MILLION)
        return counts | {"running": running, "waiting": len(states) - running, "stepping": stepping}


def _count_answers(step: _Step, now: float) -> None:
    generated, lasts = 0, []
    for track in step.batch:
        if (made := track.request.num_output_tokens) > track.made:
            generated += made - track.made
            if track.made:
                lasts.append(track.last)
            track.made, track.last = made, now
    step.counts["generated_tokens"] = generated
    for last, count in Counter(lasts).items():  # nearly always one: the step before
        step.counts[f"gaps_{bisect_left(GAP_BOUNDS, now - last)}"] += count
        step.counts["gaps"] += round((now - last) * count * MILLION)


class Occupancy:
    """The time for which data-parallel ranks have had a request open, where their steps cannot be seen."""

    def __init__(self) -> None:
        self._open = Counter[str]()
        self._seconds = self._changed = 0.0

    def change(self, rank: str, requests: int, now: float) -> None:
        self._seconds, self._changed = self.seconds(now), now
        self._open += Counter({rank: requests})  # which drops a rank that has none

    def seconds(self, now: float) -> float:
        return self._seconds + len(self._open) * (now - self._changed)
