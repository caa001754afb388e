"""A scheduler's thread that follows its cache, and reports its prefixes, its room and its steps.

    block pool -- KV events --> this thread <-- Follow -- the HTTP server <-- GET -- a router
                                            -- Changed -->                -- Update, ... -->

Only digests leave the process. A step does nothing for it but append vLLM's events to a queue. Room is read
from the scheduler's own counts, so it cannot go stale when steps stop.
"""

import time
from collections import deque
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored

from kvbaton.engine import patches
from kvbaton.engine.holdings import Followers, Holdings
from kvbaton.engine.steps import MILLION, Steps
from kvbaton.kv_transfer.groups import Group
from kvbaton.kv_transfer.node import TICK_SECONDS, Node
from kvbaton.kv_transfer.sockets import Sockets
from kvbaton.protocol import prefixes
from kvbaton.protocol.descriptor import HEADROOM_TOKENS, Prefixes
from kvbaton.protocol.routes import deployment_secret

_PACE_SECONDS = 0.05


def knowledge(config: Any, groups: Sequence[Group]) -> Prefixes:
    """With a window or a state, a hit needs more than the blocks before it, so events would overstate it."""
    if not config.cache_config.enable_prefix_caching:
        return "none"
    return "reported" if len(groups) == 1 and not (groups[0].window or groups[0].states) else "guessed"


class Feed(Node[Followers]):
    """`admit` and `finish` are for the engine's thread."""

    def __init__(self, config: Any, groups: Sequence[Group], pool: Any, steps: Steps, host: str) -> None:
        super().__init__(Followers(config.parallel_config.data_parallel_index, self._figures), Sockets(host))
        self._steps = steps
        self._pool, self._block_size, self._secret = pool, groups[0].block_size, deployment_secret()
        # A window or a state takes blocks whatever the length, so those are shared out over the longest.
        longest = config.model_config.max_model_len
        longest += -longest % self._block_size
        self._block_tokens = longest / sum(group.blocks(longest) for group in groups)
        self.cache_tokens = int((pool.num_gpu_blocks - 1) * self._block_tokens)  # one is the null block
        self._requests: dict[str, Any] = {}
        self._events: deque[Any] = deque()
        self._holdings = Holdings()
        self._due = 0.0
        if knowledge(config, groups) == "reported":
            patches.divert_cache_events(pool, self._events)

    def admit(self, request: Any) -> None:
        self._requests[request.request_id] = request
        # A client may ask for events about the blocks that it reuses, and those would count as copies.
        request.kv_cache_report_mode = "incremental"

    def finish(self, request: Any) -> None:
        self._requests.pop(request.request_id, None)

    def work(self) -> float:
        if (now := time.monotonic()) >= self._due:
            self._due = now + _PACE_SECONDS
            for _ in range(len(self._events)):
                self._take(self._events.popleft())
            with self.locked() as followers:
                if not followers.waiting:
                    return TICK_SECONDS
                followers.tell(self._holdings, self._free(), now)
        return self._due - now + 0.001  # a poll rounds down to milliseconds

    def _run(self) -> None:
        """If it dies the engine serves on, and routers guess."""
        super()._run()
        patches.divert_cache_events(self._pool, deque(maxlen=0))

    def _figures(self) -> dict[str, int]:
        return self._steps.figures(time.monotonic()) | {"cache_used": round(self._pool.get_usage() * MILLION)}

    def _free(self) -> int:
        """A step may be under way. What that makes this miss, the next reading has."""
        wanted = sum(
            max(0, each.num_tokens - each.num_computed_tokens)
            + min(each.max_tokens - each.num_output_tokens, HEADROOM_TOKENS)
            for each in list(self._requests.values())
        )
        return int(self._pool.get_num_free_blocks() * self._block_tokens - wanted)

    def _take(self, event: Any) -> None:
        if isinstance(event, BlockRemoved):
            self._holdings.remove(event.block_hashes)
        elif isinstance(event, AllBlocksCleared):
            self._holdings.clear()
        elif isinstance(event, BlockStored) and event.block_size == self._block_size:
            self._store(event)

    def _store(self, event: Any) -> None:
        """A block's extra keys are its adapter, its media, the first one's salt, and its embeddings.

        Only adapter and salt are text. A chain ends before any other key, since no worker renders media for a
        router: see `prompts.py`.
        """
        hashes, keys = event.block_hashes, event.extra_keys or [None]
        if event.extra_keys:
            plain = takewhile(lambda own: not own or all(isinstance(key, str) for key in own), keys)
            hashes = hashes[: len(list(plain))]
        tokens = event.token_ids[: len(hashes) * self._block_size]
        if event.parent_block_hash is not None:
            self._holdings.extend(event.parent_block_hash, hashes, tokens)
        elif hashes:
            adapter = event.lora_name or ""
            salt = "".join((keys[0] or ())[bool(adapter) :])
            # See `adapters.py` for what follows the name.
            root = prefixes.root(self._secret, adapter.rpartition("@")[0] or adapter, salt)
            self._holdings.begin(root, hashes, tokens)
