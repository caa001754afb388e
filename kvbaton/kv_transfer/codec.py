"""Which rows are quantized, and where each lies in a frame. Both ends work this out alike.

The choice depends only on a row's position and the prompt's length, so the values that decode gets do not
depend on batching, chunking, TP sizes or how much of the prompt it already had.
"""

from collections.abc import Iterable

from kvbaton.kernels.wire import GROUP, INT8, Encoding, Run, run_bytes
from kvbaton.kv_transfer.groups import window_start
from kvbaton.kv_transfer.planes import Plane, Shard
from kvbaton.protocol.messages import Format, Piece

# Attention leans on the first tokens: sending them as they are cuts the KL error two to three times.
SINK_TOKENS = 4
# Below this, a group's scales would cost most of what its int8 rows save.
SMALLEST_GROUP = 16
_ALIGNMENT = 64
_EVERY_ROW = 2**62


def runs(shard: Shard, pieces: Iterable[Piece], wanted: Format, offset: int = 0) -> tuple[list[Run], int]:
    """The runs that carry `pieces`, laid out from `offset`, and the offset at which they end."""
    found = []
    for piece in pieces:
        plane, held = shard.planes[piece.plane], shard.heads(piece.plane)
        head, dtype = piece.head - held.start, wanted.dtypes[piece.plane]
        own, (first, last) = piece.plane - shard.held.start, _quantized(plane, wanted)
        for start, stop, encoding in _stretches(plane, piece, dtype, first, last):
            if start < stop:
                run = Run(own, head, piece.heads, start, stop, encoding, first, last, dtype, offset)
                found.append(run)
                offset += -(-run_bytes(run, plane.lines, plane.width) // _ALIGNMENT) * _ALIGNMENT
    return found, offset


def zero_run(shard: Shard, plane: int, start: int, stop: int) -> Run:
    """The run that clears rows [start, stop) of a plane."""
    heads, dtype = len(shard.heads(plane)), shard.planes[plane].dtype
    return Run(plane - shard.held.start, 0, heads, start, stop, Encoding.ZERO, 0, 0, dtype, 0)


def sendable(plane: Plane, ready: int, prompt_tokens: int) -> int:
    """The row below which a plane may leave, once `ready` tokens are computed.

    A group waits until all that its scales cover is there. A window and a state wait for the prompt's end.
    """
    if ready >= prompt_tokens:
        return _EVERY_ROW
    return 0 if plane.window or plane.rows else ready - ready % GROUP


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


def _quantized(plane: Plane, wanted: Format) -> tuple[int, int]:
    # Prefill may have given back the start of a group that a window cuts, so no scale can cover it.
    first = max(SINK_TOKENS, -(-window_start(plane.window, wanted.stop) // GROUP) * GROUP)
    tail = wanted.prompt_tokens % GROUP
    last = wanted.prompt_tokens - (tail if tail < SMALLEST_GROUP else 0)
    return (first, last) if wanted.codec == "c8" and first < last else (0, 0)
