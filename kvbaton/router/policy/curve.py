"""How a measured cost grows with size.

A line will not do: attention makes long prompts dearer by the token, and latency makes small transfers dearer
by the byte. So each power of two has its own point, which is the median of its latest samples. Noise mostly
adds time, so of two middle samples the lower counts.
"""

from bisect import bisect_left

# A new sample replaces those of its size that are older than this, however many they are.
RECENT_SECONDS = 30.0


class Curve:
    __slots__ = ("_kept", "_points", "_samples")

    def __init__(self, kept: int = 5) -> None:
        self._kept = kept
        self._samples: dict[int, list[tuple[int, float, float]]] = {}  # size, cost and time, by octave
        self._points: list[tuple[int, float]] = []

    def __bool__(self) -> bool:
        return bool(self._points)

    def add(self, size: int, cost: float, now: float) -> None:
        size = max(1, size)
        earlier = self._samples.get(size.bit_length(), ())
        recent = [sample for sample in earlier if now - sample[2] < RECENT_SECONDS]
        self._samples[size.bit_length()] = [*recent, (size, max(0.0, cost), now)][-self._kept :]
        self._draw()

    def forget(self, before: float) -> None:
        """Drop the sizes that have had no sample since then."""
        self._samples = {octave: some for octave, some in self._samples.items() if some[-1][2] >= before}
        self._draw()

    def reaches(self, size: int) -> bool:
        """Whether `at` rests on a sample of at least half this size."""
        return bool(self._points) and size <= 2 * self._points[-1][0]

    def at(self, size: float) -> float:
        """Straight between its points, and in proportion beyond them. 0 if it has none."""
        points = self._points
        if not points:
            return 0.0
        above = bisect_left(points, (size,))
        if 0 < above < len(points):
            (left, low), (right, high) = points[above - 1 : above + 1]
            return low + (high - low) * (size - left) / (right - left)
        nearest, cost = points[-1 if above else 0]
        return cost * size / nearest

    @property
    def rate(self) -> float:
        """The cost of one unit at the largest size, where fixed costs count least."""
        size, cost = self._points[-1] if self._points else (1, 0.0)
        return cost / size

    def _draw(self) -> None:
        ordered = (sorted(some, key=lambda sample: sample[1] / sample[0]) for some in self._samples.values())
        self._points = sorted(some[(len(some) - 1) // 2][:2] for some in ordered)
