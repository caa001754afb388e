"""Whether decode has room for one more load.

vLLM cannot preempt a load, counts none against `max_num_seqs`, and lets loads take every free block. Left to
it, arriving KV would evict the streams that are running.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kvbaton.kv_transfer.groups import Group
from kvbaton.protocol.descriptor import HEADROOM_TOKENS


@dataclass(frozen=True)
class Demand:
    """One request's call on the cache."""

    tokens: int  # of its prompt and its answer so far
    more: int  # the most that it may still generate
    held: int  # blocks that it has, or shares with a request that has them

    def blocks(self, groups: Sequence[Group]) -> int:
        """The free blocks to keep for it."""
        tokens = self.tokens + min(self.more, HEADROOM_TOKENS)
        return max(0, sum(group.blocks(tokens) for group in groups) - self.held)


class Room:
    """For one pass of the scheduler over its queue. `admitted` are the requests that run or load."""

    def __init__(
        self, admitted: Iterable[Demand], free_blocks: int, groups: Sequence[Group], seats: int
    ) -> None:
        kept = [demand.blocks(groups) for demand in admitted]
        self._groups = groups
        self._blocks = free_blocks - sum(kept)
        self._seats = seats - len(kept)
        self._empty = not kept
        # Once one has to wait, so do those behind it. Short prompts would otherwise starve a long one.
        self.closed = False

    def admit(self, demand: Demand) -> bool:
        """A request alone is always admitted, since waiting would free nothing."""
        self._blocks -= demand.blocks(self._groups)
        self._seats -= 1
        self.closed = not self._empty and (self._blocks < 0 or self._seats < 0)
        self._empty = False
        return not self.closed
