"""One engine's blocks, as vLLM keeps them: the least recently used go first, and a prompt from its end."""

from collections import OrderedDict
from collections.abc import Sequence


class Cache:
    """A request `take`s blocks, `name`s them once they are filled, and `release`s them."""

    def __init__(self, blocks: int) -> None:
        self.free = blocks  # no request holds them, though they may have a prefix
        self.changes: dict[int, bool] = {}  # whether each is there now; emptied by whoever reports them
        self._holders: dict[int, int] = {}
        # Those that no request holds. A block that no later prompt can match is in here as an `object()`.
        self._idle: OrderedDict[object, None] = OrderedDict()

    def hits(self, blocks: Sequence[int]) -> int:
        """How many of a prompt's first blocks are here."""
        for count, block in enumerate(blocks):
            if block not in self._idle and block not in self._holders:
                return count
        return len(blocks)

    def take(self, hits: Sequence[int], more: int) -> bool:
        """Hold these blocks and `more` empty ones, or none if there is no room."""
        needed = more + sum(block in self._idle for block in hits)
        if needed > self.free:
            return False
        self.free -= needed
        self._hold(hits)
        while len(self._idle) > self.free:
            if isinstance(block := self._idle.popitem(last=False)[0], int):
                self.changes[block] = False
        return True

    def name(self, blocks: Sequence[int]) -> None:
        """As many empty blocks now hold these. One that another request has filled meanwhile is shared."""
        self.free += sum(block in self._holders for block in blocks)
        self._hold(blocks)
        self.changes.update(dict.fromkeys(blocks, True))

    def release(self, blocks: Sequence[int], unnamed: int = 0, unfilled: int = 0) -> None:
        """Full blocks stay, even those that nothing will match. An unfilled one is the next to be used."""
        self.free += unnamed + unfilled
        for _ in range(unnamed if self._idle else 0):  # first in line, they are as good as empty
            self._idle[object()] = None
        for block in reversed(blocks):
            if (holders := self._holders.pop(block)) > 1:
                self._holders[block] = holders - 1
            else:
                self._idle[block] = None
                self.free += 1

    def _hold(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
