"""Reads between two unified buffers, on the Mooncake Transfer Engine."""

import json
import os
from typing import Any

from kvbaton.errors import KvbatonError
from kvbaton.kv_transfer.buffer import UnifiedBuffer
from kvbaton.kv_transfer.sockets import with_port

# Mooncake takes its settings from the environment, where a user's own value wins.
SETTINGS = {
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",  # else each read opens a connection
    "MC_TCP_SLICE_SIZE": str(1 << 20),  # the default of 64 KiB spends the link's time on system calls
}


def open_engine(host: str) -> Any:
    if ":" in host:
        os.environ.setdefault("MC_USE_IPV6", "1")  # read once, on import
    try:
        from mooncake.engine import TransferEngine
    except ImportError as error:
        raise KvbatonError(
            f"Mooncake cannot be loaded ({error}); install its wheel, libibverbs, libnuma and libcurl"
        ) from error
    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)
    engine = TransferEngine()
    # The protocol named here chooses nothing: Mooncake takes RDMA where it finds a NIC, and else TCP.
    if engine.initialize(with_port(host, 0), "P2PHANDSHAKE", "tcp", ""):
        raise KvbatonError(f"Mooncake could not start on {host}; its own log lines above give the cause")
    return engine


class Transport:
    """One per rank. `wanted` is auto, tcp or rdma; `name` is what Mooncake installed."""

    def __init__(self, host: str, wanted: str, buffer: UnifiedBuffer) -> None:
        if wanted == "tcp":
            os.environ["MC_FORCE_TCP"] = "1"
        self._engine = open_engine(host)
        self._buffer = buffer  # keeps the registered memory alive for as long as a read can land in it
        self.name = "rdma" if "MC_FORCE_TCP" not in os.environ and self._has_nic() else "tcp"
        if wanted == "rdma" and self.name != "rdma":
            raise KvbatonError("transport is rdma, but Mooncake found no RDMA device; use auto or tcp")
        if self._engine.register_memory(buffer.address, buffer.size):
            raise KvbatonError(
                f"Mooncake could not register {buffer.size} bytes; raise the locked-memory limit (ulimit -l)"
            )
        self.segment = with_port(host, self._engine.get_rpc_port())

    def start_read(self, segment: str, address: int, slot: int, size: int) -> int | None:
        """Begin to copy a peer's bytes into one of our slots. None if it could not begin."""
        local = self._buffer.slots[slot].data_ptr()
        handle: int = self._engine.batch_transfer_async_read(segment, [local], [address], [size])
        return handle or None

    def outcome(self, handle: int) -> bool | None:
        """Whether the read succeeded, or None while bytes can still land. A final answer frees the handle.

        Mooncake's blocking calls are no use here: they spin, and on a timeout forget a read that goes on.
        """
        return {1: True, -1: False}.get(self._engine.transfer_check_status(handle))

    def _has_nic(self) -> bool:
        topology = json.loads(self._engine.get_local_topology()) or {}
        return any(nics for lists in topology.values() for nics in lists)
