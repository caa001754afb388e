"""The answer of the router's `POST /probe`."""

from typing import Literal

import msgspec


class ProbeResult(msgspec.Struct, frozen=True):
    """One real hand-over through one pair. A figure is None where the probe failed before measuring it."""

    prefill: str
    decode: str
    verdict: Literal["pass", "fail"]
    reason: str | None  # why it failed
    transport: str
    codec: str
    tokens: int  # in the prompt
    wire_bytes: int | None = None
    raw_bytes: int | None = None
    bytes_per_second: float | None = None
    codec_error: float | None = None  # root mean square, relative to that of the values
    logprob_gap: float | None = None  # between decode's next-token logprobs and prefill's own
