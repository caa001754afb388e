"""Gives each LoRA adapter a name that covers its weights, for the engine core only.

Both prefix caches and the hand-over's comparison go by that name. It runs on the HTTP server's loop, and
`patches.py` hooks it in.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from vllm.lora.utils import get_adapter_absolute_path


def adapter_digest(path: str) -> str:
    """Of its config and its weights, wherever they lie. Where there are no such files, the path stands in."""
    digest = hashlib.sha256()
    files = sorted(filter(Path.is_file, Path(get_adapter_absolute_path(path)).glob("adapter_*")))
    for each in files:
        with each.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16] if files else path


class Adapters:
    """Files are read when the engine loads them, since they may be replaced before the first request."""

    def __init__(self, loaded: Iterable[Any]) -> None:
        self._digests: dict[int, asyncio.Future[str]] = {}  # by vLLM's id, which a reload in place keeps
        for adapter in loaded:
            self._read(adapter)

    async def load(self, original: Callable[[Any], Awaitable[bool]], adapter: Any) -> bool:
        """In place of the engine client's `add_lora`."""
        loaded = await original(adapter)
        await asyncio.shield(self._read(adapter))
        return loaded

    async def submit(self, original: Callable[[Any], Awaitable[None]], request: Any) -> None:
        """In place of the call that sends a request to the engine core."""
        if adapter := request.lora_request:
            digest = await asyncio.shield(self._digests.get(adapter.lora_int_id) or self._read(adapter))
            named = replace(adapter, lora_name=f"{adapter.lora_name}@{digest}")
            request = replace(request, lora_request=named)
        await original(request)

    def _read(self, adapter: Any) -> asyncio.Future[str]:
        reading = asyncio.get_running_loop().run_in_executor(None, adapter_digest, adapter.lora_path)
        self._digests[adapter.lora_int_id] = reading
        return reading
