"""The logical shape of a cache, which is the same on every rank at every TP size."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from kvbaton.errors import KvbatonError
from kvbaton.kernels.wire import DTYPES, INT8, Lines


@dataclass(frozen=True)
class Plane:
    """One tensor of one layer's state, as [token, head, channel]."""

    layer: str
    name: str
    heads: int  # over all ranks
    width: int
    lines: Lines
    dtype: int  # index into `wire.DTYPES`, in which two peers may differ
    exact: bool = False  # never quantized on the way: too small to pay, or quantized already
    float_bytes: int = 2  # of a value of the model's, which is what a static plane's int8 stands for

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
    """One rank's part of the planes."""

    planes: tuple[Plane, ...]
    rank: int
    ranks: int

    def heads(self, plane: int) -> range:
        return heads_of_rank(self.planes[plane].heads, self.rank, self.ranks)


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
    whole = repr([(p.layer, p.name, p.heads, p.width, int(p.lines), p.exact) for p in planes])
    kinds = dict.fromkeys(f"{plane.name} {plane.heads}x{plane.width}" for plane in planes)
    layers = len({plane.layer for plane in planes})
    return f"{layers} layers of {', '.join(kinds)} ({hashlib.sha256(whole.encode()).hexdigest()[:8]})"
