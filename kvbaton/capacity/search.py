"""The cheapest counts that pass a trial, in few trials. More of a role is taken never to do harm."""

import math
from collections.abc import Callable
from typing import NamedTuple

Counts = tuple[int, ...]  # replicas, by role

MOST_REPLICAS = 1024  # of a role, in a manifest
# Trades of one role for the other that may fail in a row, before no further one is tried.
_PATIENCE = 3


class Verdict(NamedTuple):
    passed: bool
    blame: tuple[int, ...]  # the misses that more of each role might have prevented
    useful: Counts  # with this many of each, no two requests would have shared a rank


class Search:
    def __init__(self, trial: Callable[[Counts], Verdict], devices: Counts, least: Counts) -> None:
        """`devices` are those of one replica of each role. Fewer than `least` fail untried."""
        self._trial, self._devices, self._least = trial, devices, least
        self.tried: dict[Counts, Verdict] = {}

    def cheapest(self, start: Counts) -> Counts | None:
        """Of all. None if no counts pass."""
        counts = tuple(min(max(each), MOST_REPLICAS) for each in zip(start, self._least, strict=True))
        if not (best := self._grown(counts)):
            return None
        best = self.trimmed(best)
        while cheaper := self._traded(best):
            best = self.trimmed(cheaper)
        return best

    def passes(self, counts: Counts) -> bool:
        if not _within(self._least, counts) or max(counts) > MOST_REPLICAS:
            return False
        if counts not in self.tried:
            if any(not verdict.passed and _within(counts, other) for other, verdict in self.tried.items()):
                return False
            self.tried[counts] = self._trial(counts)
        return self.tried[counts].passed

    def trimmed(self, counts: Counts) -> Counts:
        """From counts that pass: each role in turn, down in growing strides and then by halves."""
        for role in range(len(counts)):
            failing, stride = self._least[role] - 1, 1
            while counts[role] - failing > 1:
                fewer = max(counts[role] - stride, (failing + counts[role]) // 2)
                if self.passes(trying := _with(counts, role, fewer)):
                    counts, stride = trying, 2 * stride
                else:
                    failing = fewer
        return counts

    def cost(self, counts: Counts) -> int:
        return sum(count * each for count, each in zip(counts, self._devices, strict=True))

    def _grown(self, counts: Counts) -> Counts | None:
        growth = 0.125
        while not self.passes(counts):
            if (verdict := self.tried.get(counts)) is None:
                return None
            roles = [r for r, count in enumerate(counts) if count < min(verdict.useful[r], MOST_REPLICAS)]
            if not roles:
                return None
            for role in [r for r in roles if 4 * verdict.blame[r] >= sum(verdict.blame)] or roles:
                counts = _with(counts, role, min(math.ceil(counts[role] * (1 + growth)), MOST_REPLICAS))
            growth = min(2 * growth, 1)
        return counts

    def _traded(self, best: Counts) -> Counts | None:
        """The roles share one allowance of misses, so more of one may save a greater cost of the other."""
        for role, other in ((0, 1), (1, 0)) if len(best) == 2 else ():
            failures = 0
            for fewer in range(best[role] - 1, self._least[role] - 1, -1):
                more = (self.cost(best) - 1 - fewer * self._devices[role]) // self._devices[other]
                if failures == _PATIENCE or self._too_few(role, fewer):
                    break
                if more > best[other]:
                    if self.passes(trying := _with(_with(best, role, fewer), other, more)):
                        return trying
                    failures += 1
        return None

    def _too_few(self, role: int, count: int) -> bool:
        """Whether as many have failed wholly by their own fault."""
        return any(
            not verdict.passed and counts[role] >= count and verdict.blame[role] == sum(verdict.blame)
            for counts, verdict in self.tried.items()
        )


def _with(counts: Counts, role: int, count: int) -> Counts:
    return (*counts[:role], count, *counts[role + 1 :])


def _within(counts: Counts, other: Counts) -> bool:
    return all(ours <= theirs for ours, theirs in zip(counts, other, strict=True))
