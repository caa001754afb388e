"""The unified buffer: the only memory of a rank that the network can reach."""

from dataclasses import dataclass

import torch

HOST = torch.device("cpu")
_ALIGNMENT = 2 << 20  # Ascend's HCCS links need it, and it lets a CPU use huge pages


@dataclass(frozen=True)
class Slots:
    """The buffer's shape. It depends on no model and no prompt."""

    count: int = 8
    size: int = 16 << 20  # bytes in each, and so in the largest frame

    @staticmethod
    def may_take(held: int, free: int) -> bool:
        """Whether a peer that holds `held` slots gets another.

        One alone gets half of them, a second half of the rest, and so on, so a frozen peer leaves some over.
        """
        return held < free

    def figures(self, free: int) -> dict[str, int]:
        return {"buffer_bytes": self.count * self.size, "buffer_slots_in_use": self.count - free}


class UnifiedBuffer:
    """Untyped bytes: each plane in a frame keeps its own dtype. The state machines say who owns a slot.

    `pinned` is for host memory that an accelerator copies to and from.
    """

    def __init__(self, slots: Slots, device: torch.device = HOST, pinned: bool = False) -> None:
        self.size = slots.count * slots.size
        # torch rounds pinned memory up to a power of two, so room to align it would double it.
        spare = 0 if pinned else _ALIGNMENT
        # Zeroed, so that no request pays for the page faults.
        memory = torch.zeros(self.size + spare, dtype=torch.uint8, device=device, pin_memory=pinned)
        torch.get_device_module(device).synchronize()  # or the zeros could land after the first frame
        skip = -memory.data_ptr() % _ALIGNMENT if spare else 0
        self.slots = torch.split(memory[skip : skip + self.size], slots.size)
        self.address = self.slots[0].data_ptr()
