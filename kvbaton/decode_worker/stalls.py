"""How long each hand-over holds up the answers that this engine is making. It reads no clock.

Unpacking takes the engine's interpreter, and on a CPU its cores, which prefill may share too. So the steps
during a hand-over are compared with those just before it, and those open at once share the difference.
"""

import statistics
from collections import defaultdict, deque

# After so many steps with a hand-over open, the batch has changed too much to be compared with the old one.
FRESH_STEPS = 32
# Steps vary by more than one hand-over adds, so its figure is the mean of so many of about its size.
AVERAGED = 32


class Stalls:
    def __init__(self) -> None:
        self._quiet = deque[float](maxlen=3)  # the seconds of the latest steps with no hand-over open
        self._since_quiet = 0
        self._began: float | None = None  # of the running step, if it is one of answers alone
        self._lost = 0.0  # by a hand-over that had been open from the start
        self._open: dict[str, float | None] = {}  # `_lost` when each began. None once it cannot be told.
        self._latest = defaultdict[int, deque[float]](lambda: deque(maxlen=AVERAGED))  # by octave of size

    def open(self, request_id: str) -> None:
        self._open[request_id] = self._lost if self._quiet else None

    def close(self, request_id: str, tokens: int) -> float | None:
        """Seconds. None if none like it has had answers to hold up, and steps to compare with."""
        before, latest = self._open.pop(request_id, None), self._latest[tokens.bit_length()]
        if before is not None:
            latest.append(self._lost - before)
        return max(0.0, statistics.fmean(latest)) if latest else None

    def step(self, now: float, *, idle: bool, has_prompt: bool) -> None:
        """A step begins. One that computes a prompt is long for its own reason, and is left out."""
        began, self._began = self._began, None if idle or has_prompt else now
        if not (idle or began is None or self._open):
            self._quiet.append(now - began)
            self._since_quiet = 0
        elif self._quiet and (idle or self._since_quiet >= FRESH_STEPS):
            self._quiet.clear()
            self._open = dict.fromkeys(self._open)
        elif self._quiet and began is not None:
            self._since_quiet += 1
            self._lost += (now - began - statistics.median(self._quiet)) / len(self._open)
