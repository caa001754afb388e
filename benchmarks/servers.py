"""Ours, stock and plain servers, all from the product's launch function so that they are set alike."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from http.client import HTTPResponse
from pathlib import Path
from typing import Any, Literal

import psutil
from prometheus_client.parser import text_string_to_metric_families

from kvbaton.cli.engine import command
from kvbaton.cli.machine import this_machine
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.deployment import Spec
from kvbaton.spec.launch import launch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOST = "127.0.0.1"
KVBATON = (sys.executable, "-m", "kvbaton")
Kind = Literal["ours", "stock", "plain"]


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log: Path

    def post(self, path: str, body: Any = None) -> HTTPResponse:
        request = urllib.request.Request(
            self.url + path, json.dumps(body).encode(), {"content-type": "application/json"}
        )
        return urllib.request.urlopen(request, timeout=600)

    def metric(self, name: str, **labels: str) -> float:
        with urllib.request.urlopen(f"{self.url}/metrics", timeout=60) as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def cpu_seconds(self) -> float:
        """So far, of all its processes."""
        root = psutil.Process(self.process.pid)
        return sum(sum(process.cpu_times()[:2]) for process in (root, *root.children(recursive=True)))

    def wait(self, path: str = "/health") -> None:
        for _ in range(6000):
            with contextlib.suppress(OSError), urllib.request.urlopen(self.url + path, timeout=5):
                return
            if self.process.poll() is not None:
                break
            time.sleep(0.1)
        raise SystemExit(f"{self.url} did not start:\n{self.log.read_text()[-4000:]}")


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def server(argv: Sequence[str], port: int, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile(prefix="kvbaton-benchmark-") as log:
        process = subprocess.Popen(argv, env=env, stdout=log, stderr=log, process_group=0)
        try:
            yield Server(f"http://{HOST}:{port}", process, Path(log.name))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def engine(
    kind: Kind, role: Role, args: Sequence[str] = (), **variables: str
) -> contextlib.AbstractContextManager[Server]:
    """With the threads that each engine of one pair gets on this machine."""
    port, spec = free_port(), Spec.model_validate({"model": MODEL, "engineArgs": list(args)})
    argv, env = command(launch(spec, role, host=HOST, port=port, machine=this_machine(2)))
    if kind != "ours":
        for flag in ("--kv-transfer-config", "--middleware"):
            del argv[argv.index(flag) : argv.index(flag) + 2]
    if kind == "stock":
        config = {
            "kv_connector": "MooncakeConnector",
            "kv_connector_module_path": "kvbaton.engine.cpu_mooncake",
            "kv_role": "kv_producer" if role == "prefill" else "kv_consumer",
            "kv_connector_extra_config": {"mooncake_protocol": "tcp"},
        }
        argv += ["--kv-transfer-config", json.dumps(config)]
    return server(argv, port, env | variables)


def our_router(
    prefill: Server, decode: Server, codec: str, split: str = "always"
) -> contextlib.AbstractContextManager[Server]:
    port = free_port()
    workers = ("--prefill", prefill.url, "--decode", decode.url)
    return server(
        [*KVBATON, "router", *workers, "--codec", codec, "--split", split, "--port", str(port)], port
    )


def vllm_router(*args: str) -> contextlib.AbstractContextManager[Server]:
    port = free_port()
    argv = [
        *(sys.executable, "-m", "vllm_router.launch_router", *args),
        *("--port", str(port), "--prometheus-port", str(free_port()), "--log-level", "warning"),
    ]
    return server(argv, port)
