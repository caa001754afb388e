"""The reshard plan: which prefill rank sends which heads to a decode rank."""

from kvbaton.kv_transfer.planes import Shard, heads_of_rank
from kvbaton.protocol.messages import Piece


def plan(shard: Shard, prefill_ranks: int, start: int, stop: int) -> dict[int, tuple[Piece, ...]]:
    """By prefill rank, the pieces that give `shard` tokens [start, stop) of each of its heads once."""
    pieces: dict[int, list[Piece]] = {}
    for index, plane in enumerate(shard.planes):
        wanted = shard.heads(index)
        copies = max(1, prefill_ranks // plane.heads)
        # Copies share the work by long stretches of planes, which keeps each one's frames large.
        copy = (index * copies // len(shard.planes) + shard.rank) % copies
        for source in range(copy, prefill_ranks, copies):
            held = heads_of_rank(plane.heads, source, prefill_ranks)
            both = range(max(wanted.start, held.start), min(wanted.stop, held.stop))
            if both:
                pieces.setdefault(source, []).append(Piece(index, both.start, len(both), start, stop))
    return {source: tuple(found) for source, found in pieces.items()}
