"""Lets an engine sleep while all its requests wait for a peer.

Such an engine steps every millisecond, because only a step can bring it word from its ranks. Our scheduler's
thread hears of the same events from the peer, and wakes it. `patches.py` hooks this in.
"""

import queue
from collections.abc import Callable
from typing import Any

from vllm.v1.engine import EngineCoreRequestType

# Pauses grow with the wait, so what comes unannounced, such as a compiled grammar, is late by a part of it.
_FIRST_SECONDS, _GROWTH, _LONGEST_SECONDS = 0.0002, 1.15, 0.1


class Doze:
    def __init__(self) -> None:
        self._core: Any = None
        self._pause = _FIRST_SECONDS

    def wake(self) -> None:
        """For any thread. Steps then come quickly again, since the ranks may be a moment behind."""
        self._pause = _FIRST_SECONDS
        if self._core:
            self._core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))

    def step(self, original: Callable[[Any], bool], core: Any) -> bool:
        """In place of one turn of the engine's loop. True if the model ran."""
        self._core = core
        executed = original(core)
        if executed or not core.scheduler.has_requests():
            self._pause = _FIRST_SECONDS
            return executed
        try:
            order = core.input_queue.get(timeout=self._pause)
        except queue.Empty:
            self._pause = min(_LONGEST_SECONDS, self._pause * _GROWTH)
        else:
            self._pause = _FIRST_SECONDS
            core._handle_client_request(*order)
        return False
