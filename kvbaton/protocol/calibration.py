"""What a command asks of `python -m kvbaton.calibration`, which imports torch so that the command need not.

The task is one line of JSON on its input, and the answer all of its output. It exits when its input closes.
"""

from typing import Any

from msgspec import Struct

Chat = list[dict[str, str]]  # each message's role and content
Sample = str | Chat

FEWEST_TOKENS, DEFAULT_TOKENS, MOST_TOKENS = 1024, 16_384, 1_048_576


class Source(Struct, frozen=True):
    model: str  # a folder, or an id on the hub
    revision: str | None = None
    token: str | None = None
    download_dir: str | None = None


class Calibrate(Struct, frozen=True, tag=True):
    source: Source
    samples: list[Sample] | None  # None for the built-in ones
    tokens: int
    output: str


class Cost(Struct, frozen=True):
    layer: int
    plane: str
    clipped: float  # the share of its values
    error: float  # root mean square, as a share of the values' own


class Report(Struct, frozen=True, tag=True):
    measured: int  # tokens
    held_out: int
    costs: list[Cost]  # on those held out


class Recall(Struct, frozen=True, tag=True):
    """Find the model's scales in this machine's cache, or measure them into it."""

    source: Source


class Check(Struct, frozen=True, tag=True):
    """Check scales against the model. The answer is the folder that decode is to load."""

    source: Source
    config: dict[str, Any]
    scales: str | None  # None for the checkpoint's own
    ascend: bool


class Found(Struct, frozen=True, tag=True):
    path: str


class Refusal(Struct, frozen=True, tag=True):
    message: str


Task = Calibrate | Recall | Check
