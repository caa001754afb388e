"""When to start a failed worker again, and when to give up. No clock: the caller says what time it is."""

# Before each start in a row. The last gives a driver time to take back the devices' memory.
PAUSES = (1.0, 3.0, 10.0, 30.0)
STABLE_SECONDS = 300.0


class Backoff:
    """For one worker."""

    def __init__(self) -> None:
        self.failures = 0  # in a row
        self._serving_since: float | None = None

    def recovered(self, now: float) -> None:
        """Stability counts from here, so a worker that is slow to fail as it loads is still in a loop."""
        self._serving_since = now

    def failed(self, now: float) -> float | None:
        """The pause before the next start, or None for a crash loop."""
        if self._serving_since is not None and now - self._serving_since >= STABLE_SECONDS:
            self.failures = 0
        self._serving_since = None
        self.failures += 1
        return PAUSES[self.failures - 1] if self.failures <= len(PAUSES) else None
