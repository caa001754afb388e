"""A private network namespace, whose loopback can be made a slow link. Needs `unshare`, `ip` and `tc`."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

import huggingface_hub

from benchmarks.servers import MODEL
from kvbaton.cli.machine import this_machine

SLOW_SHARE = 0.77  # of the rate at which prefill makes KV
TOKEN_VALUES = 30 * 2 * 3 * 64
TOKEN_BYTES = TOKEN_VALUES * (2 if this_machine(2).native_bf16 else 4)
_INSIDE = "KVBATON_BENCHMARK_NAMESPACE"


def isolate() -> None:
    """Starts this program again inside the namespace, unless it is there."""
    if _INSIDE not in os.environ:
        huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
        argv = ["unshare", "--map-root-user", "--net", sys.executable, *sys.orig_argv[1:]]
        os.execvpe(argv[0], argv, {**os.environ, _INSIDE: "1", "HF_HUB_OFFLINE": "1"})
    _run("ip link set lo up")


def slow_rate(tokens: int, prefill_seconds: float) -> float:
    """In bits per second."""
    return SLOW_SHARE * tokens * TOKEN_BYTES * 8 / prefill_seconds


@contextlib.contextmanager
def shaped(bits_per_second: float) -> Iterator[None]:
    """With a network's packets, since the bucket must hold a whole one and loopback's are 64 KiB."""
    _run("ip link set lo mtu 9000")
    _run(f"tc qdisc add dev lo root tbf rate {bits_per_second:.0f} burst 70k latency 50ms")
    try:
        yield
    finally:
        _run("tc qdisc del dev lo root")
        _run("ip link set lo mtu 65536")


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, env={"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"})
