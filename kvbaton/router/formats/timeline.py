"""One request's times and attempts: the one record behind its metrics, its spans and its line in the log.

Times are of `time.monotonic`, and 0 for what has not happened.
"""

from collections.abc import Mapping
from typing import Literal, Protocol

import msgspec

Route = Literal["split", "whole"]
Leg = Literal["prefill", "decode", "whole"]


class Attempt(msgspec.Struct, eq=False, gc=False):
    route: Route
    reason: str  # as in the response's header
    began: float
    worker: str  # that is to answer
    prefill: str | None = None
    prefilled: float = 0.0  # prefill's reply came
    answered: float = 0.0  # its first result came: a stream's first token, or else the whole answer
    failed: float = 0.0
    failure: str = ""  # one word: a stage, or what cut its answer short
    counted: bool = False  # in the histograms

    def fail(self, failure: str, now: float) -> None:
        self.failure, self.failed = failure, now


class Trace(Protocol):
    """The spans of a request that is traced."""

    id: str

    def leg(self, attempt: Attempt, leg: Leg) -> Mapping[str, str]:
        """A leg leaves now. Returns the headers that put its engine's spans under it."""

    def end(self, timeline: "Timeline", model: str) -> None: ...


class Timeline(msgspec.Struct, eq=False):
    id: str = ""
    path: str = ""
    arrived: float = 0.0  # its headers
    queued: float = 0.0  # its body had been read, and it asked for a seat
    admitted: float = 0.0
    first_token: float = 0.0  # of a stream
    ended: float = 0.0
    status: int | None = None  # unless the client left before it had one
    outcome: str = ""
    attempts: list[Attempt] = []  # a new list each time, in a Struct
    trace: Trace | None = None

    @property
    def placed(self) -> float:
        return self.attempts[0].began if self.attempts else 0.0
