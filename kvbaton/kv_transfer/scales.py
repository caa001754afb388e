"""Decode's static scales on their way to prefill. They travel once, and a digest names them after that.

Each decode rank states those of its own heads, and a prefill rank places them by global head. So prefill
needs no scales of its own, and serves decode workers with different ones at the same time.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
import torch

from kvbaton.kernels.wire import FLOATS, INT8, Scales
from kvbaton.kv_transfer.planes import Shard
from kvbaton.protocol.messages import MAX_MESSAGE_BYTES, Format, Inverse


@dataclass(frozen=True)
class Statement:
    """One decode rank's scales, in parts that each fit a message. Empty for a float cache."""

    digest: str = ""
    parts: tuple[tuple[Inverse, ...], ...] = ()


def state(shard: Shard, scales: Scales | None, with_draft: bool = False) -> Statement:
    inverses = [
        Inverse(index, shard.heads(index).start, FLOATS.index(inverse.dtype), _bytes(inverse))
        for index, inverse in (zip(shard.held, scales.inverses, strict=True) if scales else ())
        if inverse is not None and (with_draft or not shard.planes[index].draft)
    ]
    if not inverses:
        return Statement()
    step = max(1, MAX_MESSAGE_BYTES // 2 // max(len(inverse.values) for inverse in inverses))
    parts = tuple(tuple(inverses[first : first + step]) for first in range(0, len(inverses), step))
    return Statement(hashlib.sha256(msgspec.msgpack.encode(inverses)).hexdigest()[:32], parts)


@dataclass
class _Entry:
    inverses: dict[int, torch.Tensor] = field(default_factory=dict)  # by plane
    scales: Scales | None = None  # once every plane has come
    asked: float = float("-inf")


class ScaleBook:
    """The scales that a prefill rank has been given, by digest. The least lately used are forgotten."""

    LIMIT = 256

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._entries: dict[str, _Entry] = {}

    def find(self, wanted: Format) -> Scales | None:
        """The same object every time, so that the kernels prepare it once."""
        entry = self._entries[wanted.scales] = self._entries.pop(wanted.scales, _Entry())
        if len(self._entries) > self.LIMIT:
            del self._entries[next(iter(self._entries))]
        if entry.scales is None and self._is_whole(entry.inverses, wanted.dtypes):
            entry.scales = Scales(tuple(map(entry.inverses.get, self._shard.held)))
        return entry.scales

    def take_turn_to_ask(self, digest: str, now: float, interval: float) -> bool:
        """For scales that `find` has just missed. One answer serves all the transfers that wait."""
        entry = self._entries[digest]
        if now - entry.asked < interval:
            return False
        entry.asked = now
        return True

    def add(self, digest: str, inverses: Iterable[Inverse]) -> None:
        """Raises ValueError for scales that fit no plane."""
        if (entry := self._entries.get(digest)) and entry.scales is None:
            entry.inverses |= {inverse.plane: self._placed(inverse) for inverse in inverses}

    def _is_whole(self, inverses: Mapping[int, torch.Tensor], dtypes: Sequence[int]) -> bool:
        planes = enumerate(zip(self._shard.planes, dtypes, strict=False))
        static = (index for index, (plane, dtype) in planes if dtype == INT8 and not plane.exact)
        return all(index in inverses for index in static)

    def _placed(self, inverse: Inverse) -> torch.Tensor:
        """Over this rank's heads. Those that the decode rank lacks are never packed for it, and stay 0."""
        if not (0 <= inverse.plane < len(self._shard.planes) and 0 <= inverse.dtype < len(FLOATS)):
            raise ValueError(f"plane {inverse.plane} or dtype {inverse.dtype} does not exist")
        plane, dtype = self._shard.planes[inverse.plane], FLOATS[inverse.dtype]
        heads, odd = divmod(len(inverse.values), plane.width * dtype.itemsize)
        if odd or not 0 <= inverse.head < inverse.head + heads <= plane.heads:
            raise ValueError(f"they do not fit {plane.name} in {plane.layer}")
        whole = torch.zeros(plane.heads, plane.width, dtype=dtype, device="cpu")
        given = torch.frombuffer(bytearray(inverse.values), dtype=dtype)
        whole[inverse.head : inverse.head + heads] = given.view(heads, -1)
        held = self._shard.heads(inverse.plane)
        return whole[held.start : held.stop].clone()


def _bytes(values: torch.Tensor) -> bytes:
    return values.flatten().contiguous().view(torch.uint8).numpy().tobytes()
