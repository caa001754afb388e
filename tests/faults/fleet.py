"""Two prefill and two decode engines behind `kvbaton router`, each on a host of its own."""

import contextlib
import functools
import importlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from kvbaton.cli.engine import command
from kvbaton.cli.guard import GRACE_SECONDS
from kvbaton.cli.machine import this_machine
from kvbaton.protocol import routes
from kvbaton.spec.deployment import Spec
from kvbaton.spec.launch import launch
from tests.engines import CHUNKED, MAX_RANKS, SECRET, SMALL, Engine, Wanted, call, metrics
from tests.faults.network import OBSERVER, Network, move_to
from tests.forks import Fork, import_vllm

NAMES = ("prefill-0", "prefill-1", "decode-0", "decode-1")  # as the router names them
FALLS_BACK = "decode-1"  # its node lists an RDMA device that it cannot open, as a pod's may
START_SECONDS = 400
# A read that began before a link was cut keeps its slot until TCP, which has backed off, tries again.
AFTER_A_CUT_SECONDS = 45
_SLOTS = "kvbaton_buffer_slots_in_use"
_PORT, _WINDOW_PORT = 8100, 8099
_ARGS = (*SMALL, *CHUNKED, "--worker-extension-cls", "tests.faults.window.Window")
_ENV = {routes.SECRET_VARIABLE: SECRET.decode(), "VLLM_SERVER_DEV_MODE": "1"}
_ROOT = Path(__file__).parents[2]
_CLOSE_WAIT = "08"
_GAUGES = ("kvbaton_transfers_open", _SLOTS, "kvbaton_requests_open")


class Program:
    """A process group on one host. Each of its lives has the same address, and adds to the same log."""

    def __init__(self, name, network, logs):
        self.name, self.log, self.address = name, logs / f"{name}.log", network.addresses[name]
        self.url = f"http://{self.address}:{_PORT}"
        self._network = network

    def __repr__(self):
        return self.name

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait()

    def freeze(self):
        self.signal(signal.SIGSTOP)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def processes(self):
        leader = psutil.Process(self.process.pid)
        return [leader, *leader.children(recursive=True)]

    def footprint(self):
        """Its memory leaves out mapped files, whose pages come and go with the machine's cache.

        A socket is dead when its peer has closed it.
        """
        processes = self.processes()
        memories = [process.memory_info() for process in processes]
        files = [link for process in processes for link in Path(f"/proc/{process.pid}/fd").iterdir()]
        tables = Path(f"/proc/{self.process.pid}/net").glob("tcp*")  # psutil would read our own host's
        dead = sum(
            row.split()[3] == _CLOSE_WAIT for table in tables for row in table.read_text().splitlines()
        )
        return {
            "MiB": sum(memory.rss - memory.shared for memory in memories) >> 20,
            "threads": sum(process.num_threads() for process in processes),
            "sockets": sum(link.is_socket() for link in files) - dead,
            "dead sockets": dead,
        }


class Worker(Program, Engine):
    def __init__(self, name, network, logs, folder):
        super().__init__(name, network, logs)
        self.role = name.partition("-")[0]
        self.wanted, self.folder = Wanted(self.role), folder

    def start(self):
        argv, env = _command(self.folder, self.role, self.address)
        self._has_window = False
        self.log.touch()
        nics = self.log.with_suffix(".nics")
        (nics / "mlx5_0" if self.name == FALLS_BACK else nics).mkdir(parents=True, exist_ok=True)
        settle = functools.partial(_settle, self._network.pids[self.name], nics)
        self.process = Fork(argv, env, self.log, settle)
        until(lambda: os.getpgid(self.process.pid) == self.process.pid, "its process group")

    def is_up(self):
        if not self._has_window and super().is_up():
            self._core = int(self.ranks("open_window", _WINDOW_PORT)[0])
            self._has_window = True
        return self._has_window

    def kill_core(self):
        """Its HTTP server is left to find out."""
        os.kill(self._core, signal.SIGKILL)

    def state(self, pace=""):
        """The scheduler's `blocks`, `requests` and `running`. Each step now takes `pace` more seconds."""
        with socket.create_connection((self.address, _WINDOW_PORT), timeout=30) as window:
            window.sendall(f"{pace}\n".encode())
            return json.loads(window.recv(1024))

    def held(self):
        """All that it holds for requests, by name."""
        total = metrics(self.url)
        figures = self.state() | {name: total(name) for name in _GAUGES}
        return {name: figure for name, figure in figures.items() if figure}

    def is_idle(self):
        return not self.held()


class Router(Program):
    def __init__(self, network, logs, workers):
        super().__init__("router", network, logs)
        self._listed = [word for worker in workers for word in (f"--{worker.role}", worker.url)]

    def start(self):
        argv = [*self._network.enter(self.name), sys.executable, "-m", "tests.faults.router"]
        argv += [*self._listed, "--codec", "none", "--host", self.address, "--port", str(_PORT)]
        env = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                argv, cwd=_ROOT, env=env | _ENV, stdout=log, stderr=log, process_group=0
            )

    def rows(self):
        """Of /fleet, by name. There are none while it starts."""
        assert self.process.poll() is None, f"the router has exited:\n{self.log.read_text()[-10000:]}"
        with contextlib.suppress(OSError):
            return {row["id"]: row for row in call(f"{self.url}/fleet")[1]["workers"]}
        return {}

    def inflight(self):
        return sum(row["inflight"] for row in self.rows().values())

    def count(self, name, **labels):
        return metrics(self.url)(f"kvbaton_router_{name}_total", **labels)


class Fleet:
    def __init__(self, make_model, logs):
        import_vllm(_command("any", "plain", "127.0.0.1")[1])
        folder = make_model()  # while that goes on, and while its tokenizer can still be fetched
        self.network = network = Network(("router", "plain", *NAMES))
        links = [*itertools.product((OBSERVER, "router"), NAMES), *itertools.product(NAMES[:2], NAMES[2:])]
        for link in ((OBSERVER, "router"), (OBSERVER, "plain"), *links):
            network.join(*link)
        self.workers = [Worker(name, network, logs, folder) for name in NAMES]
        self.prefills, self.decodes = self.workers[:2], self.workers[2:]
        self.pairs = list(itertools.product(self.prefills, self.decodes))
        self.router = Router(network, logs, self.workers)
        self.plain = Worker("plain", network, logs, folder)  # vLLM alone, for the baselines
        for program in (self.router, self.plain, *self.workers):
            program.start()

    def close(self):
        for program in (self.router, self.plain, *self.workers):
            program.kill()
        self.network.close()

    def up(self):
        """The workers that are neither dead nor starting."""
        return [worker for worker in self.workers if worker.process.poll() is None and worker.is_up()]

    def ready(self, prefills=2, decodes=2):
        """Wait until the router uses so many of each role. Returns all that it uses."""

        def enough():
            rows = self.router.rows()
            ready = [w for w in self.workers if w.is_up() and rows and rows[w.name]["state"] == "ready"]
            roles = [worker.role for worker in ready]
            return roles.count("prefill") >= prefills and roles.count("decode") >= decodes and ready

        return until(enough, "the router to use its workers", START_SECONDS, pause=0.5)

    def strike(self, worker, fault):
        others = [other.name for other in self.workers if other.role != worker.role]
        match fault:
            case "killed":
                worker.kill()
            case "core killed":
                worker.kill_core()
                worker.process.wait(60)
            case "terminated":  # how a drain that has run out of time ends its engine
                worker.signal(signal.SIGTERM)
                # vLLM may stop its core and then wait for ever on the open streams, so the guard kills it.
                killing = time.monotonic() + GRACE_SECONDS
                while worker.process.poll() is None and time.monotonic() < killing:
                    time.sleep(0.1)
                worker.kill()
            case "frozen":
                worker.freeze()
            case "cut off":
                for host in ("router", *others):
                    self.network.cut(worker.name, host)
            case "cut from peers":
                for host in others:
                    self.network.cut(worker.name, host)
            case _:
                raise ValueError(fault)

    def heal(self):
        """Undo every fault. It does not wait for a worker to start."""
        self.network.mend()
        self.network.speed_up()
        for program in (self.router, *self.workers):
            program.thaw()
            if program.process.poll() is not None:
                program.kill()
                program.start()

    def pace(self, seconds, workers):
        for worker in workers:
            worker.state(pace=seconds)

    def slow_links(self):
        """The KV of 900 tokens now takes 8 s to cross."""
        for prefill, decode in self.pairs:
            self.network.slow(prefill.name, decode.name, "4mbit")

    @contextlib.contextmanager
    def transfers_begun(self, *pairs, among=None):
        """Leaves the block once KV is crossing between each of these pairs, and between one `among` those."""

        def carried(pair):
            return self.network.carried(pair[0].name, pair[1].name)

        def is_crossing(pair):
            return carried(pair) - before[pair] > 100_000

        before = {pair: carried(pair) for pair in self.pairs}
        yield
        until(lambda: all(map(is_crossing, pairs)) and any(map(is_crossing, among or pairs)), "KV to cross")

    def received(self):
        """Call the result for the tokens received since, by vLLM. A dead worker's last count stands."""

        def counts():
            return {w.process: w.received_tokens() for w in self.up() if w.role == "decode"}

        def since():
            latest.update(counts())
            return sum(latest.values()) - sum(before.values())

        before = counts()
        latest = dict(before)
        return since

    def wait_idle_after_a_kill(self):
        """A killed worker resets a connection with one packet, which a slowed link may drop.

        The read on it then keeps decode's slot for Mooncake's 30 s. All else must be freed as soon as ever.
        """
        self.wait_idle(but=[(worker.name, _SLOTS) for worker in self.decodes])
        self.wait_idle(AFTER_A_CUT_SECONDS)

    def wait_idle(self, seconds=10, workers=None, but=()):
        """By default well within the lease, so that what is freed only by expiring fails the test."""
        held = {}

        def is_idle():
            held.clear()
            for worker in workers or self.up():
                held.update({(worker.name, name): figure for name, figure in worker.held().items()})
            for excused in but:
                held.pop(excused, None)
            if not workers and (inflight := self.router.inflight()):
                held["router"] = inflight
            return not held

        until(is_idle, held, seconds, pause=0.2)


def _settle(host, nics):
    move_to(host)
    importlib.import_module("kvbaton.kv_transfer.transport")._RDMA_NICS = nics
    # oneDNN keeps about 2 MiB for each size of step that it has seen, which would hide a leak of ours.
    importlib.import_module("vllm._custom_ops")._supports_onednn = False


def _command(folder, role, address):
    spec, machine = Spec.model_validate({"model": folder, "engineArgs": _ARGS}), this_machine(MAX_RANKS)
    argv, env = command(
        launch(spec, role.replace("plain", "decode"), host=address, port=_PORT, machine=machine)
    )
    if role == "plain":
        for flag in ("--kv-transfer-config", "--middleware"):
            del argv[argv.index(flag) : argv.index(flag) + 2]
    return argv, env | _ENV


def until(condition, what, seconds=30, pause=0.02):
    """Asking a whole fleet takes enough CPU to slow it down, so the pause is the caller's to choose."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up after {seconds} s on {what}"
        time.sleep(pause)
    return result
