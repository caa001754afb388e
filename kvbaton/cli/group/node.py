"""What a leader and a follower both have."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field

from kvbaton.cli.group.lifeline import Terms
from kvbaton.cli.worker import Worker


@dataclass
class Node:
    rank: int
    terms: Terms
    drain_seconds: int  # for all of a drain, its settling included; 0 stops the engine at once
    # Runs this node's part of the engine, given the leader's IP address.
    engine: Callable[[str], AbstractAsyncContextManager[Worker]]
    phase: str = "starting"
    leaving: asyncio.Event = field(default_factory=asyncio.Event)  # set when a drain is asked for

    def state(self) -> str:
        return "draining" if self.leaving.is_set() else self.phase
