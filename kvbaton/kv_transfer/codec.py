"""Which rows are quantized, and where each lies in a frame. Both ends work this out alike.

The choice depends only on a row's position and the prompt's length, so the values that decode gets do not
depend on batching, chunking, TP sizes or how much of the prompt it already had.
"""

from collections.abc import Iterable

from kvbaton.kernels.wire import GROUP, INT8, Encoding, Run, run_bytes
from kvbaton.kv_transfer.planes import Plane, Shard
from kvbaton.protocol.messages import Format, Piece

# Attention leans on the first tokens: sending them as they are cuts the KL error two to three times.
SINK_TOKENS = 4
# Below this, a group's scales would cost most of what its int8 rows save.
SMALLEST_GROUP = 16
_ALIGNMENT = 64


def runs(shard: Shard, pieces: Iterable[Piece], wanted: Format, offset: int = 0) -> tuple[list[Run], int]:
    """The runs that carry `pieces`, laid out from `offset`, and the offset at which they end."""
    first, last = _quantized(wanted)
    found = []
    for piece in pieces:
        plane, held = shard.planes[piece.plane], shard.heads(piece.plane)
        head, dtype = piece.head - held.start, wanted.dtypes[piece.plane]
        for start, stop, encoding in _stretches(plane, piece, dtype, first, last):
            if start < stop:
                run = Run(piece.plane, head, piece.heads, start, stop, encoding, first, last, dtype, offset)
                found.append(run)
                offset += -(-run_bytes(run, plane.lines, plane.width) // _ALIGNMENT) * _ALIGNMENT
    return found, offset


def zero_runs(shard: Shard, start: int, stop: int) -> list[Run]:
    """Runs that clear tokens [start, stop) of every plane."""
    return [
        Run(index, 0, len(shard.heads(index)), start, stop, Encoding.ZERO, 0, 0, plane.dtype, 0)
        for index, plane in enumerate(shard.planes)
        if start < stop
    ]


def sendable(ready: int, prompt_tokens: int) -> int:
    """How many of the `ready` tokens may leave: a group waits until all that its scales cover is there."""
    return prompt_tokens if ready >= prompt_tokens else ready - ready % GROUP


def _stretches(
    plane: Plane, piece: Piece, dtype: int, first: int, last: int
) -> tuple[tuple[int, int, Encoding], ...]:
    if plane.exact or dtype == INT8:
        return ((piece.start, piece.stop, Encoding.RAW if plane.exact else Encoding.STATIC),)
    return (
        (piece.start, min(piece.stop, first), Encoding.RAW),
        (max(piece.start, first), min(piece.stop, last), Encoding.C8),
        (max(piece.start, last), piece.stop, Encoding.RAW),
    )


def _quantized(wanted: Format) -> tuple[int, int]:
    tail = wanted.prompt_tokens % GROUP
    last = wanted.prompt_tokens - (tail if tail < SMALLEST_GROUP else 0)
    return (SINK_TOKENS, last) if wanted.codec == "c8" and last else (0, 0)
