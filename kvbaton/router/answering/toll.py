"""The workers that went away while they had one request, and whether it may be sent to more.

The router cannot tell a request that kills its workers from one that was unlucky. So it bounds how many may
be down at once after having had it, and stops sooner where one more would leave nothing to serve with.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from kvbaton.router.errors import ApiError
from kvbaton.router.policy.placement import Worker
from kvbaton.router.workers.fleet import Fleet

MAX_DOWN = 3
# Whether or not the workers have come back since, or a request could go round a fleet that restarts quickly.
MAX_LOSSES = 6


class Toll:
    """`lost` has a worker's id for each earlier loss.

    `serves_without` says whether the fleet could serve if the workers with these ids died too.
    """

    def __init__(self, fleet: Fleet, lost: Sequence[str], serves_without: Callable[[set[str]], bool]) -> None:
        self._fleet = fleet
        self._had = set(lost)
        self._losses = len(lost)
        self._serves_without = serves_without

    def add(self, *workers: Worker) -> None:
        """All that had an attempt in which one was lost. A request can kill both of a pair at once."""
        self._had.update(worker.id for worker in workers)
        self._losses += 1

    async def admits(self, *chosen: Worker) -> bool:
        """False if one of the chosen is no longer in rotation. Raises ApiError if they must not be risked."""
        if self._losses >= MAX_LOSSES:
            raise _ended(f"It has lost its worker {self._losses} times")
        if not (missing := self._missing()):
            return True
        with ExitStack() as held:
            for worker in chosen:
                self._fleet.claim(worker, held, computes=False)  # or all who retry now would choose the same
            # One that died along with the last, as on the same node, must not be held against the request.
            await self._fleet.check(self._had.union(worker.id for worker in chosen).difference(missing))
            if len(self._missing()) > 1:
                await self._fleet.check(missing)  # only their connections may have broken
        if not all(map(self._fleet.in_rotation, chosen)):
            return False
        down = self._missing()
        # One loss shows no pattern, even if it took both of a pair, as the loss of their node does.
        if len(down) >= MAX_DOWN or (self._losses > 1 and self.stakes_the_fleet(*chosen)):
            raise _ended(f"{' and '.join(down)} went away while they had it")
        return True

    def stakes_the_fleet(self, *chosen: Worker) -> bool:
        """Whether several that had the request are down, and nothing could serve if these followed them."""
        return len(down := self._missing()) > 1 and not self._serves_without(self._at_risk(chosen, down))

    def _missing(self) -> list[str]:
        return sorted(filter(self._fleet.is_missing, self._had))

    def _at_risk(self, chosen: Sequence[Worker], down: Sequence[str]) -> set[str]:
        """A worker that runs the request whole plays both roles."""
        roles = {self._fleet.members[name].role for name in down}
        return {worker.id for worker in chosen if len(chosen) == 1 or worker.descriptor.role in roles}


def _ended(found: str) -> ApiError:
    cure = "so it may be what stops them: see their logs"
    return ApiError(502, f"This request is sent to no other worker. {found}, {cure}.")
