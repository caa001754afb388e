"""The shell around one state machine: its thread, its lock and its clock."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from kvbaton.kv_transfer.machine import Machine
from kvbaton.kv_transfer.sockets import Sockets
from kvbaton.protocol.messages import Inspect

logger = logging.getLogger(__name__)
M = TypeVar("M", bound=Machine)

TICK_SECONDS = 0.25


class Node(Generic[M]):
    """Only the node's thread touches the sockets, and nothing slow runs under the lock.

    An engine step that enters `locked()` therefore never waits for the network or for a kernel. `wake_engine`
    is called when the machine has news.
    """

    def __init__(self, machine: M, sockets: Sockets, wake_engine: Callable[[], None] = lambda: None) -> None:
        self.address = sockets.address
        self._machine = machine
        self._sockets = sockets
        self._wake_engine = wake_engine
        self._lock = threading.Lock()
        self._stopping = False
        self._crash: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="kvbaton", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._stopping = True
        self._sockets.wake()
        self._thread.join(5)

    @contextlib.contextmanager
    def locked(self, wake: bool = False) -> Iterator[M]:
        """The machine, for any thread. `wake` says that the change may give `work` something to do."""
        if self._crash:
            # Stopping the engine is better than leaving it up with blocks that nothing will free.
            raise RuntimeError("the hand-over thread has died") from self._crash
        with self._lock:
            yield self._machine
            wake = wake or bool(self._machine.outbox)
        if wake and threading.current_thread() is not self._thread:
            self._sockets.wake()

    def prepare(self) -> None:
        """Called once on the node's thread, before any work."""

    def work(self) -> float:
        """Do one piece of slow work on the node's thread, and return the seconds until more may be due."""
        return TICK_SECONDS

    def flush(self) -> None:
        """Send what the machine has queued. For the node's thread only."""
        with self._lock:
            outbox, self._machine.outbox = self._machine.outbox, []
            news, self._machine.news = self._machine.news, False
        for peer, message in outbox:
            self._sockets.send(peer, message)
        if news:
            self._wake_engine()

    def _run(self) -> None:
        machine = self._machine
        next_tick = wait = 0.0
        try:
            self.prepare()
            while not self._stopping:
                received = self._sockets.receive(wait)
                now = time.monotonic()
                with self._lock:
                    for peer, message in received:
                        if isinstance(message, Inspect):
                            machine.send(peer, machine.report(message.transfer))
                        else:
                            machine.receive(peer, message, now)
                if now >= next_tick:
                    next_tick = now + TICK_SECONDS
                    with self._lock:
                        machine.tick(now)
                    # An open transfer hears from its peer far more often, so none is cut off.
                    self._sockets.hang_up_idle(machine.timing.max_age)
                wait = self.work()
                self.flush()
        except Exception as error:
            self._crash = error
            logger.exception("The hand-over thread has died")
        finally:
            self._sockets.close()
