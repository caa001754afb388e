"""The answers of the router's `POST /probe` and `GET /probe/workers`."""

from typing import Literal

import msgspec

from kvbaton.protocol.descriptor import Compatibility, Role
from kvbaton.protocol.transfer import Codec, Split

PROBE_PATH = "/probe"
CANDIDATES_PATH = "/probe/workers"


class Timing(msgspec.Struct, frozen=True):
    """A pair's link against its prefill, from hand-overs in which the two take turns."""

    tokens: int  # in the longest prompt
    wire_seconds: float  # for that prompt, at the probe's `bytes_per_second`
    prefill_bytes_per_second: float  # the rate at which prefill makes KV, in the bytes that the codec sends
    auto_codec: str  # why `codec: auto` would choose as it would, in the words of its response header


class ProbeResult(msgspec.Struct, frozen=True):
    """One real hand-over through one pair. A figure is None where the probe failed before measuring it."""

    prefill: str  # empty for a decode worker by itself, on a router that never splits
    decode: str
    verdict: Literal["pass", "fail"]
    reason: str | None  # why it failed
    transport: str
    codec: str
    tokens: int  # in the prompt
    wire_bytes: int | None = None
    raw_bytes: int | None = None
    bytes_per_second: float | None = None  # with no `timing`, a fast link's is mostly latency
    codec_error: float | None = None  # root mean square, relative to that of the values
    logprob_gap: float | None = None  # between decode's next-token logprobs and prefill's own
    timing: Timing | msgspec.UnsetType = msgspec.UNSET


class Candidate(msgspec.Struct, frozen=True):
    """A worker, with what it last said of itself if it has ever answered."""

    id: str
    role: Role
    state: str  # as in /fleet
    problem: str | None  # why it cannot be probed
    inflight: int = 0
    node: str | None = None
    compatibility: Compatibility | None = None
    fell_back: bool = False  # see `Descriptor`


class Candidates(msgspec.Struct, frozen=True):
    """All that is needed to choose the probes that prove a fleet."""

    split: Split
    codecs: tuple[Codec, ...]  # all that the router may use
    workers: list[Candidate]

    @property
    def splits(self) -> bool:
        return self.split != "never"
