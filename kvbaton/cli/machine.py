"""Observing this machine, without importing torch."""

import contextlib
import math
import os
from collections.abc import Mapping
from pathlib import Path

from kvbaton.cli.addresses import LOOPBACK
from kvbaton.cli.interfaces import interface_of
from kvbaton.spec.launch import SETTINGS, Machine

_BF16_FEATURES = {"avx512_bf16", "amx_bf16", "bf16"}  # the last is Arm's
_CGROUP = "/sys/fs/cgroup"
# In cgroups 2 and 1. With no limit, the quota is `max` or -1.
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def this_machine(ranks: int, address: str = "", env: Mapping[str, str] = os.environ) -> Machine:
    """`ranks` is how many engine ranks will share it, and `address` is where their peers find them."""
    return Machine(
        cores=_cores(),
        ranks=ranks,
        native_bf16=not _BF16_FEATURES.isdisjoint(Path("/proc/cpuinfo").read_text().split()),
        settings={name: env[name] for name in SETTINGS if env.get(name)},
        interface=interface_of(address or LOOPBACK),
        address=address,
    )


def _cores() -> int:
    """The CPUs that this process may run on, or fewer where a container's quota would throttle them."""
    cores = len(os.sched_getaffinity(0))
    for files in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path(_CGROUP, name).read_text() for name in files).split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores
