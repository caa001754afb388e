"""An engine's cache groups: the layers of one group share a block table, and keep the same tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvbaton.kernels.wire import Blocks

Tables = Sequence[Blocks]  # one request's block table in each group


@dataclass(frozen=True)
class Group:
    block_size: int
    window: int = 0  # if not 0, a token attends to so many, itself included, and older blocks are given back
    states: int = 0  # if not 0, a block holds one recurrent state, and a request at most so many blocks

    def blocks(self, tokens: int) -> int:
        """The most that a request of this length holds between steps."""
        whole = -(-tokens // self.block_size)
        if self.window:
            return min(whole, -(-self.window // self.block_size) + 1)
        return self.states or whole

    def needed(self, stop: int) -> range:
        """The places in a block table of all that token `stop` reads."""
        last = (stop - 1) // self.block_size
        return range(last if self.states else window_start(self.window, stop) // self.block_size, last + 1)


def window_start(window: int, stop: int) -> int:
    """The first token that token `stop` attends to."""
    return max(0, stop - window + 1) if window else 0
