"""Reads between two unified buffers, on the Mooncake Transfer Engine."""

import json
import os
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from kvbaton.errors import KvbatonError
from kvbaton.kv_transfer.buffer import HOST, Slots, UnifiedBuffer
from kvbaton.kv_transfer.peers import Peers
from kvbaton.protocol.addresses import with_port

# Mooncake takes its settings from the environment, where a user's own value wins.
SETTINGS = {
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",  # else each read opens a connection
    "MC_TCP_SLICE_SIZE": str(1 << 20),  # the default of 64 KiB spends the link's time on system calls
    # In milliseconds. The default would give a read up during the 30 s for which an NPU's link retries it.
    "ASCEND_TRANSFER_TIMEOUT": "35000",
}
_RDMA_NICS = Path("/sys/class/infiniband")  # lists the node's, even those that a container cannot open
_NPU_BUILD = "mooncake-transfer-engine-npu"
# For a device's memory that cannot be registered.
_CURES = {
    "ascend": "check that /etc/hccn.conf is there",
    "rdma": "use Mooncake's build for CUDA, on a node with GPUDirect RDMA",
}


def open_engine(host: str, protocol: str = "tcp") -> Any:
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
    # The protocol chooses nothing. A build for NPUs takes Ascend's; others, RDMA if there is a NIC, else TCP.
    if engine.initialize(with_port(host, 0), "P2PHANDSHAKE", protocol, ""):
        raise KvbatonError(f"Mooncake could not start on {host}; its own log lines above give the cause")
    return engine


class Transport:
    """One per rank, with its buffer. `wanted` is auto, tcp or rdma; `name` is what Mooncake installed.

    The buffer lies beside the cache, on `device`, unless the transport is TCP, which reaches only the host.
    That device must be selected in each thread that calls this.
    """

    def __init__(self, host: str, wanted: str, slots: Slots, device: torch.device = HOST) -> None:
        if wanted == "tcp":
            os.environ["MC_FORCE_TCP"] = "1"
        forced, on_npu = "MC_FORCE_TCP" in os.environ, device.type == "npu"
        self._engine = open_engine(host, "ascend" if on_npu and not forced else "tcp")
        self.name = self._installed(forced, on_npu)
        if wanted == "rdma" and self.name == "tcp":
            raise KvbatonError("transport is rdma, but Mooncake found no RDMA device; use auto or tcp")
        # Mooncake takes TCP without a word. That is no fall back on a CPU with no such NIC, as on a laptop.
        self.fell_back = self.name == "tcp" and not forced and (device != HOST or any(_RDMA_NICS.glob("*")))
        if self.name == "tcp" or device == HOST:
            self.buffer = UnifiedBuffer(slots, pinned=device != HOST)
            cure = "raise the locked-memory limit (ulimit -l)"
        else:
            self.buffer = UnifiedBuffer(slots, device)
            cure = f"{_CURES[self.name]}, or set transport to tcp"
        if self._engine.register_memory(self.buffer.address, self.buffer.size):
            raise KvbatonError(f"Mooncake could not register {self.buffer.size} bytes; {cure}")
        self.segment = with_port(host, self._engine.get_rpc_port())
        self.peers = Peers(lambda segment: not self._engine.send_probe(segment))

    def start_read(self, segment: str, address: int, slot: int, size: int) -> int | None:
        """Begin to copy a peer's bytes into one of our slots. None if it could not begin.

        `segment` is a name from `peers`.
        """
        local = self.buffer.slots[slot].data_ptr()
        handle: int = self._engine.batch_transfer_async_read(segment, [local], [address], [size])
        return handle or None

    def outcome(self, handle: int) -> bool | None:
        """Whether the read succeeded, or None while bytes can still land. A final answer frees the handle.

        Mooncake's blocking calls are no use here: they spin, and on a timeout forget a read that goes on.
        """
        return {1: True, -1: False}.get(self._engine.transfer_check_status(handle))

    def _installed(self, forced: bool, on_npu: bool) -> str:
        if not on_npu:
            return "rdma" if not forced and self._has_nic() else "tcp"
        if not forced and not _built_for_npus():
            raise KvbatonError(
                f"this Mooncake cannot reach an NPU's memory; install {_NPU_BUILD}, or set transport to tcp"
            )
        if forced and _built_for_npus() and _npu_release() < (0, 3, 12):
            raise KvbatonError(
                f"transport is tcp, which this Mooncake may ignore; install {_NPU_BUILD}>=0.3.12, or use auto"
            )
        return "tcp" if forced else "ascend"

    def _has_nic(self) -> bool:
        topology = json.loads(self._engine.get_local_topology()) or {}
        return any(nics for lists in topology.values() for nics in lists)


def _built_for_npus() -> bool:
    """Mooncake has no call that says so, and a build from source has no name that does."""
    return "/ascend_transport.so" in Path("/proc/self/maps").read_text()


def _npu_release() -> tuple[int, ...]:
    """Empty for a build from source."""
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version(_NPU_BUILD))))
    except metadata.PackageNotFoundError:
        return ()
