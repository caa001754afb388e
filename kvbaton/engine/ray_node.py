"""One node of an engine's own Ray cluster: `python -m kvbaton.engine.ray_node NODE_JSON [COMMAND...]`.

The head runs the command once every node has joined. Any node ends when one of its Ray processes does.
"""

import contextlib
import hmac
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from kvbaton.errors import KvbatonError
from kvbaton.protocol.addresses import with_port
from kvbaton.protocol.routes import SECRET_VARIABLE, deployment_secret
from kvbaton.spec.group import RayNode

_FIRST_WITH_TOKENS = (2, 52)
# Tensors never pass through it. Ray's default is 30% of the memory.
_OBJECT_STORE_BYTES = 128 << 20
_POLL_SECONDS = 0.5
# Within the time that the supervisor's guard allows, so that there is some left to clean up.
_GRACE_SECONDS = 5.0

_ENV = {
    # Without this, Ray's processes aim a socket at a public DNS server to learn an address they were told.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # A CPU engine's cache looks like a leak to Ray, which would kill the rank.
    "RAY_memory_monitor_refresh_ms": "0",
    # Keeps the ranks in our process group, which the guard ends.
    "RAY_process_group_cleanup_enabled": "0",
}


def run(node: RayNode, command: list[str]) -> int:
    _check_version()
    # Ray reads these as it is imported, and the ranks inherit them from here.
    os.environ.update(_ENV, RAY_AUTH_TOKEN=_token(node))
    while not node.is_head and not _listens(node.head, node.port):
        time.sleep(_POLL_SECONDS)
    with _started(node) as ray:
        if node.is_head:
            while (joined := _joined(ray)) < node.nodes:
                print(f"Waiting for Ray's nodes: {joined} of {node.nodes} have joined")
                while _joined(ray) == joined:
                    _watch(ray)
            return _run_to_end(command, ray)
        while True:
            _watch(ray)


def _check_version() -> None:
    try:
        version = metadata.version("ray")
    except metadata.PackageNotFoundError:
        raise KvbatonError(
            "executor is ray, but Ray is not installed: install kvbaton's [ray] extra, or use executor native"
        ) from None
    if tuple(map(int, version.split(".")[:2])) < _FIRST_WITH_TOKENS:
        raise KvbatonError(
            f"Ray {version} has no authentication, so whoever reached its ports could run code: "
            f"install Ray {'.'.join(map(str, _FIRST_WITH_TOKENS))} or later, or use executor native"
        )


def _token(node: RayNode) -> str:
    if node.nodes == 1:
        return secrets.token_hex(32)
    if not (secret := deployment_secret()):
        raise KvbatonError(
            f"{SECRET_VARIABLE} is not set, so whoever reached Ray's ports could run code: "
            "set it to one random value on all nodes"
        )
    return hmac.new(secret, b"ray", "sha256").hexdigest()


def _listens(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=5):
        return True
    return False


@contextlib.contextmanager
def _started(node: RayNode) -> Iterator[Any]:
    """What `ray start` does, less the dashboard's process.

    That command starts it even with the dashboard and usage reports off, and it then queries the clouds'
    metadata services.
    """
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    head = with_port(node.head, node.port)
    meeting = {"gcs_server_port": node.port} if node.is_head else {"gcs_address": head}
    Node.start_api_server = lambda *args, **kwargs: None
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        # Every other port is left to the kernel, so that engines can share a host's network.
        params = RayParams(
            node_ip_address=node.address,
            node_name=node.address,
            num_cpus=node.devices,  # each data-parallel rank's scheduler takes one
            num_gpus=node.devices if node.resource == "GPU" else 0,
            resources={} if node.resource == "GPU" else {node.resource: node.devices},
            object_store_memory=_OBJECT_STORE_BYTES,
            temp_dir=folder,
            include_dashboard=False,
            no_monitor=True,
            **meeting,
        )
        ray = Node(params, head=node.is_head, shutdown_at_exit=False)
        try:
            yield ray
        finally:
            ray.kill_all_processes(check_alive=False, allow_graceful=True)


def _joined(ray: Any) -> int:
    return sum(info.state == info.ALIVE for info in ray.get_gcs_client().get_all_node_info().values())


def _watch(ray: Any) -> None:
    time.sleep(_POLL_SECONDS)
    for name, process in ray.dead_processes():
        raise KvbatonError(f"Ray's {name} ended with status {process.returncode}")


def _run_to_end(command: list[str], ray: Any) -> int:
    child = subprocess.Popen(command, env={**os.environ, "RAY_ADDRESS": ray.address})
    try:
        while child.poll() is None:
            _watch(ray)
    finally:
        child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_SECONDS)
        child.kill()
    return 128 - child.returncode if child.returncode < 0 else child.returncode


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(run(RayNode(**json.loads(sys.argv[1])), sys.argv[2:]))
