"""Cutting what a decode rank asked for into frames."""

from collections.abc import Sequence
from typing import NamedTuple

from kvbaton.kernels.wire import GROUP, Run
from kvbaton.kv_transfer import codec
from kvbaton.kv_transfer.planes import Shard
from kvbaton.protocol.messages import Format, Piece


class Cut(NamedTuple):
    pieces: tuple[Piece, ...]
    runs: list[Run]
    size: int  # in bytes
    rest: tuple[Piece, ...]


def cut(shard: Shard, unsent: Sequence[Piece], wanted: Format, sendable: Sequence[int], budget: int) -> Cut:
    """The next frame: each plane's rows below its token in `sendable`, in order, in at most `budget` bytes.

    Pieces are split only between groups, so that no group's scales travel twice. The frame is empty when
    nothing is sendable, or when not even one group fits.
    """
    pieces: list[Piece] = []
    runs: list[Run] = []
    rest: list[Piece] = []
    size = 0
    for index, piece in enumerate(unsent):
        limit = stop = min(piece.stop, sendable[piece.plane])
        while stop > piece.start:
            taken = piece._replace(stop=stop)
            more, end = codec.runs(shard, [taken], wanted, size)
            if end <= budget:
                pieces.append(taken)
                runs += more
                size = end
                break
            # Bytes are nearly proportional to tokens, so this guess is right or a group too long.
            fitting = (stop - piece.start) * (budget - size) // (end - size)
            stop = (piece.start + fitting) // GROUP * GROUP
        if stop < piece.stop:
            rest.append(piece._replace(start=max(stop, piece.start)))
        if stop < limit:
            rest += unsent[index + 1 :]
            break
    return Cut(tuple(pieces), runs, size, tuple(rest))
