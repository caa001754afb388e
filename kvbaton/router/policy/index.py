"""Which prefixes each rank's cache holds. It has no clock, so the simulator keeps the same.

A digest names a whole prefix, and an engine evicts a prompt from its end. So a rank that holds one of a
prompt's digests holds those before it, and a bisection finds the last.
"""

from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice

from kvbaton.protocol.prefixes import Prompt
from kvbaton.router.policy.placement import Rank

MAX_DIGESTS = 1 << 18  # of one rank, whatever it says
GUESSED_TOKENS = 1 << 20  # the cache of a rank that has not told its size

# The next report of a rank may have left it before a request ended. The one after cannot have.
_REPORTS_AWAITED = 2
_MAX_AWAITED = 1024


class _Cache:
    """What is known of one rank."""

    __slots__ = ("awaited", "coming", "guessed", "reported", "reports", "tokens")

    def __init__(self) -> None:
        self.tokens = GUESSED_TOKENS
        self.reported: set[int] | None = None  # None while it sends no events
        self.guessed: OrderedDict[int, None] = (
            OrderedDict()
        )  # what it was sent, the least recently used first
        self.coming: dict[int, int] = {}  # how many requests bring each digest
        self.reports = 0
        # Requests that have ended before their events came, each with the count of reports at its end.
        self.awaited: deque[tuple[int, Sequence[int]]] = deque()

    def ended(self, prompt: Prompt, computed: bool) -> None:
        digests = prompt.digests
        if computed and (self.reported is None or prompt.is_text):
            self._guess(prompt)
        elif computed and digests[-1] not in (self.reported or ()):
            self.awaited.append((self.reports, digests))
            if len(self.awaited) <= _MAX_AWAITED:
                return
            _, digests = self.awaited.popleft()
        self._withdraw(digests)

    def store(self, digests: Iterable[int]) -> None:
        if self.reported is None:
            self.reported = set()
        self.reported.update(islice(digests, MAX_DIGESTS - len(self.reported)))
        self.reports += 1
        for _ in range(len(self.awaited)):
            since, awaited = entry = self.awaited.popleft()
            if awaited[-1] in self.reported or self.reports - since >= _REPORTS_AWAITED:
                self._withdraw(awaited)
            else:
                self.awaited.append(entry)

    def _guess(self, prompt: Prompt) -> None:
        guessed = self.guessed
        for digest in reversed(prompt.digests):
            guessed[digest] = None
            guessed.move_to_end(digest)
        for _ in range(len(guessed) - min(MAX_DIGESTS, self.tokens // prompt.stride)):
            guessed.popitem(last=False)

    def _withdraw(self, digests: Sequence[int]) -> None:
        coming = self.coming
        for digest in digests:
            if (count := coming.pop(digest)) > 1:
                coming[digest] = count - 1


class PrefixIndex:
    """A rank's events are the truth. Where it sends none, or a prompt is only text, the index guesses."""

    def __init__(self) -> None:
        self._caches: dict[Rank, _Cache] = {}

    def held(self, prompt: Prompt) -> dict[Rank, int]:
        """The prompt's first tokens that each rank has or is about to have. Those with none are left out."""
        if not prompt.digests:
            return {}
        first, backwards, count = prompt.digests[0], prompt.digests[::-1], len(prompt.digests)
        held, is_text = {}, prompt.is_text
        for rank, cache in self._caches.items():
            missing, known = count, cache.guessed if is_text or cache.reported is None else cache.reported
            if first in known:
                missing = bisect_left(backwards, True, key=known.__contains__)
            if missing and backwards[missing - 1] in cache.coming:
                missing = bisect_left(backwards, True, hi=missing, key=cache.coming.__contains__)
            if missing < count:
                tokens = (count - missing) * prompt.stride
                held[rank] = tokens if missing else min(tokens, prompt.tokens)
        return held

    def expect(self, rank: Rank, prompt: Prompt) -> Callable[[bool], None]:
        """Count a request on its way. Call the result once, at its end, with whether it got a first token."""
        if not prompt.digests:
            return _nothing
        cache = self._cache(rank)
        coming = cache.coming
        for digest in prompt.digests:
            coming[digest] = coming.get(digest, 0) + 1
        return partial(cache.ended, prompt)

    def stored(self, rank: Rank, digests: Iterable[int]) -> None:
        """Call it for each of a rank's reports, even an empty one. The first ends the guessing."""
        self._cache(rank).store(digests)

    def removed(self, rank: Rank, digests: Iterable[int]) -> None:
        if reported := self._cache(rank).reported:
            reported.difference_update(digests)

    def replace(self, rank: Rank, digests: Iterable[int]) -> None:
        """The rank holds these and no others. Requests on their way still count."""
        cache = self._cache(rank)
        cache.reported = None
        cache.store(digests)

    def sized(self, rank: Rank, tokens: int) -> None:
        """Guess that the rank keeps so many tokens. 0 says that its size is not known."""
        self._cache(rank).tokens = tokens or GUESSED_TOKENS

    def forget(self, rank: Rank) -> None:
        """It has restarted or left, or its events have stopped. Its open requests no longer count."""
        self._caches.pop(rank, None)

    def _cache(self, rank: Rank) -> _Cache:
        if (cache := self._caches.get(rank)) is None:
            cache = self._caches[rank] = _Cache()
        return cache


def _nothing(computed: bool) -> None:
    pass
