"""What a router is told at start."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from kvbaton.protocol.cluster import MAX_QUEUE
from kvbaton.protocol.tracing import Export, export_of
from kvbaton.protocol.transfer import CodecSetting, Split


@dataclass(frozen=True)
class Discovery:
    """Where in a cluster the workers' pods are."""

    deployment: str  # the value of their `DEPLOYMENT` label
    namespace: str


@dataclass(frozen=True)
class RouterConfig:
    prefill: tuple[str, ...]  # base URLs; the workers are named prefill-0, prefill-1, ... by position
    decode: tuple[str, ...]
    codec: CodecSetting = "c8"
    split: Split = "always"
    api_key: str | None = field(default=None, repr=False)
    secret: bytes = field(default=b"", repr=False)
    discovery: Discovery | None = None  # in place of the URLs
    api_key_file: Path | None = None  # more keys, one to a line
    max_queue: int = MAX_QUEUE
    tracing: Export | None = field(default_factory=lambda: export_of(os.environ), repr=False)
