"""The unified buffer: the only memory of a rank that the network can reach."""

from dataclasses import dataclass

import torch

_ALIGNMENT = 2 << 20  # Ascend's HCCS links need it, and it lets a CPU use huge pages


@dataclass(frozen=True)
class Slots:
    """The buffer's shape. It depends on no model and no prompt."""

    count: int = 8
    size: int = 16 << 20  # bytes in each, and so in the largest frame

    def figures(self, free: int) -> dict[str, int]:
        return {"buffer_bytes": self.count * self.size, "buffer_slots_in_use": self.count - free}


class UnifiedBuffer:
    """Untyped bytes: each plane in a frame keeps its own dtype. The state machines say who owns a slot."""

    def __init__(self, slots: Slots) -> None:
        self.size = slots.count * slots.size
        # Zeroed, so that no request pays for the page faults.
        memory = torch.zeros(self.size + _ALIGNMENT, dtype=torch.uint8)
        skip = -memory.data_ptr() % _ALIGNMENT
        self.slots = torch.split(memory[skip : skip + self.size], slots.size)
        self.address = self.slots[0].data_ptr()
