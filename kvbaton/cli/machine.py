"""Observing this machine, without importing torch."""

import math
import os
from pathlib import Path

from kvbaton.spec.launch import SETTINGS, Machine

_BF16_FEATURES = {"avx512_bf16", "amx_bf16", "bf16"}  # the last is Arm's


def this_machine(ranks: int) -> Machine:
    """`ranks` is how many engine ranks will share it."""
    return Machine(
        cores=_cores(),
        ranks=ranks,
        native_bf16=not _BF16_FEATURES.isdisjoint(Path("/proc/cpuinfo").read_text().split()),
        settings={name: os.environ[name] for name in SETTINGS if os.environ.get(name)},
    )


def _cores() -> int:
    """The CPUs that this process may run on, or fewer where a container's quota would throttle them."""
    cores = len(os.sched_getaffinity(0))
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))
