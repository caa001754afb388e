"""Which planes of the running step to report as written, and when."""

import math
from collections.abc import Sequence

from kvbaton.kv_transfer.planes import Plane

# Each report makes a frame for each transfer, and a frame takes the forward pass's interpreter for some
# 0.2 ms. An accelerator's layers can be quicker than this, and are then reported several at a time.
_SECONDS_PER_FRAME = 0.005


class Layers:
    """For the engine's thread."""

    def __init__(self, planes: Sequence[Plane]) -> None:
        self._planes: dict[str, list[int]] = {}
        for index, plane in enumerate(planes):
            # A drafter may pass through a layer several times, and a state's hook may precede its write.
            if not (plane.draft or plane.rows):
                self._planes.setdefault(plane.layer, []).append(index)
        self._unreported: set[int] = set()
        self._interval = self._reported = math.inf

    def begin(self, transfers: int, now: float) -> None:
        """A step starts, with this many requests to hand over."""
        self._unreported, self._reported = set(), now
        self._interval = transfers * _SECONDS_PER_FRAME or math.inf

    def written(self, layer: str, now: float) -> set[int]:
        """The step has queued this layer's attention. Returns the planes to report now, if any."""
        self._unreported.update(self._planes.get(layer, ()))
        if now - self._reported < self._interval:
            return set()
        planes, self._unreported, self._reported = self._unreported, set(), now
        return planes
