"""Physical cache layouts, as data.

Every layout that we know tiles a head's tokens and channels, and stores the four resulting axes in some
order. A tensor's shape does not say which, so a worker proves its layout before it serves.
"""

from dataclasses import dataclass
from typing import Literal

import torch

Axis = Literal["token_tile", "token", "channel_tile", "channel"]
_LOGICAL: tuple[Axis, ...] = ("token_tile", "token", "channel_tile", "channel")


@dataclass(frozen=True)
class Layout:
    """How one head of one block lies in memory. `order` lists the axes from outermost to innermost."""

    order: tuple[Axis, Axis, Axis, Axis]
    tokens_per_tile: int | None = None  # None: the whole block
    channels_per_tile: int | None = None  # None: the whole head

    def view(self, heads: torch.Tensor, block_size: int) -> torch.Tensor:
        """Alias `heads`, shaped [block, head, block_size * width], as a `Pages.view`."""
        width = heads.shape[2] // block_size
        tokens, channels = self.tokens_per_tile or block_size, self.channels_per_tile or width
        sizes = dict(zip(_LOGICAL, (block_size // tokens, tokens, width // channels, channels), strict=True))
        stored = heads.view(*heads.shape[:2], *(sizes[axis] for axis in self.order))
        return stored.permute(0, 1, *(2 + self.order.index(axis) for axis in _LOGICAL))


TOKEN_MAJOR = Layout(("token_tile", "channel_tile", "token", "channel"))
CHANNEL_MAJOR = Layout(("token_tile", "channel_tile", "channel", "token"))
# AMX multiplies tiles of 16 columns, with the summed axis interleaved in pairs.
AMX_KEYS = Layout(("token_tile", "channel_tile", "token", "channel"), 16, 2)
AMX_VALUES = Layout(("channel_tile", "token_tile", "channel", "token"), 2, 16)


def nz(channels: int) -> Layout:
    """Ascend's NZ, which keeps 32 bytes of each token together: 16 channels of 16 bits, or 32 of int8."""
    return Layout(("token_tile", "channel_tile", "token", "channel"), channels_per_tile=channels)


# The layouts of (K, V) in vLLM's CPU backend, by the instruction set that it names in `layer.isa`.
CPU_LAYOUTS = {
    "vec": (CHANNEL_MAJOR, TOKEN_MAJOR),
    "vec16": (CHANNEL_MAJOR, TOKEN_MAJOR),
    "amx": (AMX_KEYS, AMX_VALUES),
}
