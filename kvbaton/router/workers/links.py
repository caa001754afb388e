"""The pairs whose workers both answer the router, but did not hear each other.

An engine takes a whole lease to find that out, so one request pays for it and the others go another way.
"""

import math
import time

from kvbaton.protocol.transfer import UNREACHED
from kvbaton.router.policy.placement import Pair

AVOID_SECONDS = 30.0
_FORGET_SECONDS = 600.0  # a pair that has not been chosen for so long may well be gone
_COSTLY_SECONDS = 2.0  # a failure that comes sooner is cheap to meet again


class Links:
    def __init__(self) -> None:
        self._cut: dict[tuple[str, ...], float] = {}  # when each last failed, or was last tried again

    def __bool__(self) -> bool:
        return bool(self._cut)

    def is_cut(self, pair: Pair) -> bool:
        since = self._cut.get(_key(pair))
        return since is not None and time.monotonic() - since < AVOID_SECONDS

    def tried(self, pair: Pair) -> None:
        """While one request finds out whether a link has mended, the others keep away."""
        if self._cut:
            now = time.monotonic()
            self._cut = {key: since for key, since in self._cut.items() if now - since < _FORGET_SECONDS}
            if _key(pair) in self._cut:
                self._cut[_key(pair)] = now

    def failed(self, pair: Pair, failure: str, seconds: float) -> None:
        if seconds >= _COSTLY_SECONDS and any(words in failure for words in UNREACHED):
            self._cut[_key(pair)] = time.monotonic()

    def worked(self, pair: Pair, began: float) -> None:
        """An unstreamed answer can end long after its hand-over, and says nothing of a cut since then."""
        if self._cut and self._cut.get(_key(pair), math.inf) <= began:
            del self._cut[_key(pair)]


def _key(pair: Pair) -> tuple[str, ...]:
    """A restart gives a clean record."""
    prefill, decode = pair.prefill, pair.decode
    return prefill.id, prefill.descriptor.boot_id, decode.id, decode.descriptor.boot_id
