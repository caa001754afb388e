"""The prefixes that one scheduler's cache holds, from its KV events, and what to tell those who follow it.

It is pure: `feed.py` gives it a thread and vLLM's events.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from kvbaton.kv_transfer.machine import Machine, Peer, Timing
from kvbaton.protocol import prefixes
from kvbaton.protocol.messages import Changed, Follow, Message, Report
from kvbaton.protocol.prefixes import HEARTBEAT_SECONDS, STRIDE_BYTES, TOKEN_BYTES, Update

JOURNAL = 16384  # changes. A follower that is further behind gets a snapshot.


@dataclass(slots=True)
class _Block:
    last: bytes  # the latest digest at its end
    rest: bytes  # the tokens since
    digests: Sequence[int]  # those that end within it
    copies: int = 1  # requests that compute a prefix at the same time each cache their own


class Holdings:
    """Blocks go by the engine's own hashes. It keeps one entry for each, so the cache bounds it."""

    def __init__(self) -> None:
        self.sequence = 0
        self._blocks: dict[Hashable, _Block] = {}
        # A block that is larger than a stride shares its first digests with those that begin like it.
        self._held: dict[int, int] = {}
        self._journal: deque[int] = deque(maxlen=JOURNAL)

    def begin(self, root: bytes, hashes: Sequence[Hashable], tokens: Sequence[int]) -> None:
        """These blocks, which share `tokens` equally, start a prompt."""
        self._store(root, b"", hashes, tokens)

    def extend(self, parent: Hashable, hashes: Sequence[Hashable], tokens: Sequence[int]) -> None:
        """What follows a block that was left out is left out too."""
        if before := self._blocks.get(parent):
            self._store(before.last, before.rest, hashes, tokens)

    def remove(self, hashes: Iterable[Hashable]) -> None:
        for name in hashes:
            if (block := self._blocks.get(name)) is None:
                continue
            block.copies -= 1
            if not block.copies:
                del self._blocks[name]
                self._count(block.digests, -1)

    def clear(self) -> None:
        self._blocks.clear()
        self._held.clear()
        self._journal.clear()
        self.sequence += 1

    def update(self, rank: int, free: int, after: int | None) -> Update:
        if after is None or not 0 <= self.sequence - after <= len(self._journal):
            return Update(rank, self.sequence, free, None, list(self._held))
        changed = set(islice(reversed(self._journal), self.sequence - after))
        stored = {digest for digest in changed if digest in self._held}
        return Update(rank, self.sequence, free, after, tuple(stored), tuple(changed - stored))

    def _store(self, last: bytes, rest: bytes, hashes: Sequence[Hashable], tokens: Sequence[int]) -> None:
        if not hashes:
            return
        data, size = rest + prefixes.packed(tokens), len(tokens) // len(hashes) * TOKEN_BYTES
        links = [last, *prefixes.chain(last, data)]
        digests, end, done = prefixes.numbers(links[1:]), len(rest), 0
        for name in hashes:
            end += size
            first, done = done, end // STRIDE_BYTES
            if block := self._blocks.get(name):
                block.copies += 1
                continue
            own = digests[first:done] if first < done else ()
            self._blocks[name] = _Block(links[done], data[done * STRIDE_BYTES : end], own)
            if own:
                self._count(own, 1)

    def _count(self, digests: Sequence[int], change: int) -> None:
        for digest in digests:
            before = self._held.pop(digest, 0)
            if after := before + change:
                self._held[digest] = after
            if not (before and after):
                self._journal.append(digest)
                self.sequence += 1


class Followers(Machine):
    """Each question is answered once, when there is news or at a heartbeat. So one who left costs nothing."""

    def __init__(self, rank: int, figures: Callable[[], dict[str, int]] = dict) -> None:
        super().__init__(Timing())
        self._figures = figures
        self.waiting: dict[Peer, tuple[Follow, float]] = {}
        self._rank = rank

    def receive(self, peer: Peer, message: Message, now: float) -> None:
        if isinstance(message, Follow):
            self.waiting[peer] = (message, now)

    def tell(self, holdings: Holdings, free: int, now: float) -> None:
        for peer, (asked, since) in list(self.waiting.items()):
            if (asked.after, asked.free) != (holdings.sequence, free) or now - since >= HEARTBEAT_SECONDS:
                del self.waiting[peer]
                self.send(peer, Changed("", holdings.update(self._rank, free, asked.after)))

    def tick(self, now: float) -> None:
        pass

    def report(self, transfer: str) -> Report:
        return Report(transfer, self._figures())
