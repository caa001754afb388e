"""Real vLLM servers on tiny models, shared between tests, and real routers in front of them."""

import asyncio
import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from kvbaton.cli.engine import command
from kvbaton.cli.machine import this_machine
from kvbaton.protocol import routes
from kvbaton.router.config import RouterConfig
from kvbaton.router.server import serving
from kvbaton.spec.deployment import Spec
from kvbaton.spec.launch import launch
from tests.forks import Fork, import_vllm

MODEL = "tiny"  # the name that every engine serves
SECRET = b"tests"
MAX_RANKS = 6
MAX_MODEL_LEN = 4096
SMALL = (
    *("--served-model-name", MODEL, "--dtype", "float32", "--max-model-len", str(MAX_MODEL_LEN)),
    *("--kv-cache-memory-bytes", str(32 << 20)),
)


@dataclasses.dataclass(frozen=True)
class Wanted:
    role: str  # prefill, decode, or plain for vLLM with nothing of ours in it
    tp: int = 1
    model: str = "six-heads"
    args: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    connector: str = "kvbaton"
    fields: str = "{}"  # further ones of the role's, as JSON
    deployment: str = "{}"  # and of the whole spec's
    forked: bool = True  # starts in a third of the time. The tests of `serve` start engines as users do.

    @property
    def ranks(self):
        return self.tp * json.loads(self.fields).get("pipelineParallel", 1)


# Chunks end inside blocks and codec groups, and block sizes differ, so that neither can be leaned on.
CHUNKED = ("--max-num-batched-tokens", "200", "--max-num-seqs", "16")
TOOLS = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
PLAIN = Wanted("plain", args=TOOLS)
PREFILL = Wanted("prefill", args=CHUNKED + TOOLS)
DECODE = Wanted("decode", args=CHUNKED + TOOLS)
PREFILL_3 = Wanted("prefill", 3, args=(*CHUNKED, "--block-size", "32"))
DECODE_2 = Wanted("decode", 2, args=("--block-size", "64"))


def call(url, body=None, method=None, headers=None, timeout=120):
    """(status, the body as JSON if it is JSON and else as text)."""
    data = None if body is None else json.dumps(body).encode()
    headers = {"content-type": "application/json", **(headers or {})}
    try:
        response = urllib.request.urlopen(
            urllib.request.Request(url, data, headers, method=method), None, timeout
        )
    except urllib.error.HTTPError as error:
        response = error
    with response:
        text = response.read().decode()
        return response.status, json.loads(text) if "json" in response.headers.get(
            "content-type", ""
        ) else text


def metrics(url):
    """`metrics(url)(name, **labels)` sums the samples that match, of which there must be one at least."""
    families = text_string_to_metric_families(call(f"{url}/metrics")[1])
    samples = [sample for family in families for sample in family.samples]

    def total(name, **labels):
        found = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
        assert found, f"{url} has no metric {name} {labels}"
        return sum(found)

    return total


def until(condition, what, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


class Engine:
    def __init__(self, wanted, folder, log, port=0):
        self.wanted, self.folder, self.log = wanted, folder, log
        with socket.create_server(("127.0.0.1", port)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        args = [*SMALL, *wanted.args]
        role = "decode" if wanted.role == "plain" else wanted.role
        if wanted.role != "plain":
            args += ["--worker-extension-cls", "tests.inspector.Inspector"]
        own, transfer = (
            {"tensorParallel": wanted.tp, **json.loads(wanted.fields)},
            {"connector": wanted.connector},
        )
        fields = {"model": folder, role: own, "kvTransfer": transfer, "engineArgs": args}
        spec = Spec.model_validate(fields | json.loads(wanted.deployment))
        place = {"host": "127.0.0.1", "port": port, "machine": this_machine(MAX_RANKS)}
        argv, env = command(launch(spec, role, **place))
        if wanted.role == "plain":
            for flag in ("--kv-transfer-config", "--middleware"):
                del argv[argv.index(flag) : argv.index(flag) + 2]
        env |= {routes.SECRET_VARIABLE: SECRET.decode(), "VLLM_SERVER_DEV_MODE": "1", **dict(wanted.env)}
        if wanted.forked:
            import_vllm(command(launch(Spec(model=folder), role, **place))[1])
            log.write_bytes(b"")
            self.process = Fork(argv, env, log)
            until(lambda: os.getpgid(self.process.pid) == self.process.pid, "its process group")
            return
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                argv, env=env, stdout=output, stderr=output, cwd=Path(__file__).parents[1], process_group=0
            )

    def is_up(self):
        assert self.process.poll() is None, f"{self.wanted} has exited:\n{self.log.read_text()[-30000:]}"
        with contextlib.suppress(OSError):
            return call(f"{self.url}/health")[0] == 200

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def private(self, path, method=None):
        """One of the routes that only the router may call."""
        return call(
            self.url + path, method=method, headers={routes.SECRET_HEADER: routes.secret_proof(SECRET)}
        )

    def ranks(self, method, *args):
        """Call a method of `tests.inspector.Inspector` in every rank."""
        status, body = call(f"{self.url}/collective_rpc", {"method": method, "args": [str(a) for a in args]})
        assert status == 200, body
        return body["results"]

    def received_tokens(self):
        """By vLLM's own count."""
        return metrics(self.url)("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")

    def is_idle(self):
        names = ["vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"]
        if self.wanted.role != "plain" and self.wanted.connector == "kvbaton":
            names += ["kvbaton_transfers_open", "kvbaton_buffer_slots_in_use"]
        return not any(map(metrics(self.url), names))


def wait_idle(*engines, seconds=10):
    """Well within the lease, so that a transfer that is only freed by expiring fails the test."""
    for engine in engines:
        until(engine.is_idle, f"{engine.wanted} to be idle", seconds)


class Pool:
    """Starts engines on demand, and stops those used longest ago to stay within `MAX_RANKS`."""

    def __init__(self, tiny, logs):
        self._tiny, self._logs = tiny, logs
        self._engines = {}
        self._started = 0

    def get(self, *wanted):
        """The engines asked for, ready. Any that a test has killed is started again."""
        for one, engine in list(self._engines.items()):
            if engine.process.poll() is not None:
                self.stop(one)
        while sum(one.ranks for one in {*self._engines, *wanted}) > MAX_RANKS:
            self.stop(next(one for one in self._engines if one not in wanted))
        for one in wanted:
            self._engines[one] = self._engines.pop(one, None) or self._start(one)
        for one in wanted:
            until(self._engines[one].is_up, f"{one} to start", 400)
        return [self._engines[one] for one in wanted]

    def stop(self, wanted):
        self._engines.pop(wanted).stop()

    def empty(self):
        for one in list(self._engines):
            self.stop(one)

    def _start(self, wanted):
        self._started += 1
        log = self._logs / f"{self._started}-{wanted.role}-tp{wanted.tp}.log"
        return Engine(wanted, self._tiny(wanted.model), log)


@contextlib.contextmanager
def router(prefill, decode, **options):
    """A real router over lists of engines, on a thread. Yields its URL once every worker is ready."""
    urls = [tuple(engine.url for engine in engines) for engines in (prefill, decode)]
    config, stop = RouterConfig(*urls, secret=SECRET, **options), threading.Event()

    async def serve():
        async with serving(config, listener):
            await asyncio.to_thread(stop.wait)

    def is_ready():
        key = {"authorization": f"Bearer {config.api_key}"}
        return all(worker["state"] == "ready" for worker in call(f"{url}/fleet", headers=key)[1]["workers"])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=asyncio.run, args=(serve(),))
        thread.start()
        try:
            until(is_ready, "the router")
            yield url
        finally:
            stop.set()
            thread.join()
