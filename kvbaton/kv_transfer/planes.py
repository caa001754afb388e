"""The logical shape of a cache, which is the same on every rank at every TP and PP size."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from kvbaton.errors import KvbatonError
from kvbaton.kernels.wire import DTYPES, INT8, Lines
from kvbaton.kv_transfer.groups import window_start


@dataclass(frozen=True)
class Plane:
    """One tensor of one layer's cache, as [row, head, channel]. Unless `rows` is set, a row is a token."""

    layer: str
    name: str
    heads: int  # over all ranks
    width: int
    lines: Lines
    dtype: int  # index into `wire.DTYPES`, in which two peers may differ
    exact: bool = False  # never quantized on the way: too small to pay, or quantized already
    float_bytes: int = 2  # of a value of the model's, which is what a static plane's int8 stands for
    window: int = 0  # as in `Group`
    rows: int = 0  # if not 0, it is a recurrent state of so many rows, which stands for all tokens so far
    draft: bool = False  # of a speculative drafter, which a peer may lack
    group: int = 0  # its block table, which is each side's own affair

    def span(self, start: int, stop: int) -> range:
        """The rows that an engine with tokens up to `start` needs, to compute token `stop`."""
        return range(self.rows) if self.rows else range(max(start, window_start(self.window, stop)), stop)

    @property
    def row_bytes(self) -> int:
        """Of one head of one token, if kvbaton quantized nothing."""
        return self.width * (self.float_bytes if self.is_static else DTYPES[self.dtype].itemsize)

    @property
    def is_static(self) -> bool:
        """Whether it holds int8 under static scales, as only decode's planes may."""
        return self.dtype == INT8 and not self.exact


@dataclass(frozen=True)
class Shard:
    """One rank's part of the planes: some heads of those in its pipeline stage."""

    planes: tuple[Plane, ...]  # of the whole engine, with a drafter's last
    rank: int  # within its stage, as is the next
    ranks: int
    stage: int = 0
    stages: tuple[int, ...] = ()  # the plane at which each ends. Empty stands for a single one.

    @cached_property
    def held(self) -> range:
        """Its stage's planes. Its kernels count them from 0."""
        return planes_of_stage(self.stages or (len(self.planes),), self.stage)

    @property
    def place(self) -> int:
        """Its number among all the `places` of its engine."""
        return self.stage * self.ranks + self.rank

    @property
    def places(self) -> int:
        return max(1, len(self.stages)) * self.ranks

    def heads(self, plane: int) -> range:
        held = plane in self.held
        return heads_of_rank(self.planes[plane].heads, self.rank, self.ranks) if held else range(0)


def planes_of_stage(stages: Sequence[int], stage: int) -> range:
    return range(stages[stage - 1] if stage else 0, stages[stage])


def heads_of_rank(heads: int, rank: int, ranks: int) -> range:
    """The global heads that vLLM gives a rank. With more ranks than heads, neighbours hold copies of one."""
    if heads % ranks and ranks % heads:
        raise KvbatonError(
            f"{heads} KV heads cannot be spread over {ranks} ranks; use a divisor or a multiple of {heads}"
        )
    first = rank * heads // ranks
    return range(first, first + max(1, heads // ranks))


def geometry(planes: Sequence[Plane]) -> str:
    """Equal for two caches exactly when their planes pair up, and readable in a refusal."""
    whole = repr(
        [(p.layer, p.name, p.heads, p.width, int(p.lines), p.exact, p.window, p.rows) for p in planes]
    )
    kinds = dict.fromkeys(
        f"{plane.name} {plane.heads}x{plane.width}" + f" in a window of {plane.window}" * bool(plane.window)
        for plane in planes
    )
    layers = len({plane.layer for plane in planes})
    return f"{layers} layers of {', '.join(kinds)} ({hashlib.sha256(whole.encode()).hexdigest()[:8]})"
