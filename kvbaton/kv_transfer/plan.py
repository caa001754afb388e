"""The reshard plan: which prefill rank sends which heads to a decode rank."""

from collections.abc import Sequence

from kvbaton.kv_transfer.planes import Shard, heads_of_rank, planes_of_stage
from kvbaton.protocol.messages import Piece


def plan(
    shard: Shard, prefill_ranks: int, start: int, stop: int, stages: Sequence[int] = ()
) -> dict[int, tuple[Piece, ...]]:
    """By prefill rank, the pieces that take `shard` from token `start` to token `stop`, each head once.

    Prefill's ranks are numbered stage by stage, and `stages` is as in `Shard`. Planes past its last stage
    are left out.
    """
    stages = stages or (len(shard.planes),)
    ranks = prefill_ranks // len(stages)
    pieces: dict[int, list[Piece]] = {}
    for stage in range(len(stages)):
        offered = planes_of_stage(stages, stage)
        for index in _both(offered, shard.held):
            plane = shard.planes[index]
            wanted, rows = shard.heads(index), plane.span(start, stop)
            copies = max(1, ranks // plane.heads)
            # Copies share the work by long stretches of planes, which keeps each one's frames large.
            copy = ((index - offered.start) * copies // len(offered) + shard.rank) % copies
            for source in range(copy, ranks, copies):
                if rows and (heads := _both(wanted, heads_of_rank(plane.heads, source, ranks))):
                    piece = Piece(index, heads.start, len(heads), rows.start, rows.stop)
                    pieces.setdefault(stage * ranks + source, []).append(piece)
    return {source: tuple(found) for source, found in pieces.items()}


def _both(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))
