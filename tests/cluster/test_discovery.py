"""The router against a real API server.

No pod runs: each has its status patched to point at a fake worker in this process.
"""

import asyncio
import base64
import json
import subprocess
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import aiohttp
import pytest
from kubernetes.aio.config import incluster_config
from msgspec.structs import replace

from kvbaton.protocol.cluster import ADMITTED, DEPLOYMENT, ENGINE_PORT_NAME, POD_INDEX, REVISION, ROLE
from kvbaton.router.config import Discovery
from kvbaton.router.workers import mirror, upstream
from tests.router import fake_worker as fake
from tests.router.conftest import loop, start  # noqa: F401
from tests.router.fake_worker import COMPATIBILITY, TEXT, FakeWorker
from tests.router.process import RouterProcess
from tests.router.rig import eventually
from tests.router.test_resume import dying, generating

pytestmark = pytest.mark.cluster


class Deployment:
    """Does by hand what the operator and the kubelet would."""

    def __init__(self, kubectl, namespace):
        self.namespace = namespace
        self.kubectl = lambda *args, **options: kubectl("--namespace", namespace, *args, **options)

    def create(self, kind, name, labels=(), api="v1", **body):
        metadata = {"name": name, "labels": dict(labels)}
        document = {"apiVersion": api, "kind": kind, "metadata": metadata, **body}
        self.kubectl("create", "-f", "-", input=json.dumps(document))

    def revision(self, role, revision, **more):
        labels = {DEPLOYMENT: "chat", ROLE: role, REVISION: revision, **more}
        self.create("ControllerRevision", f"{role}-{revision}", labels, "apps/v1", revision=1, data={})

    def admit(self, revision):
        self.kubectl("label", "controllerrevisions", "-l", f"{REVISION}={revision}", f"{ADMITTED}=true")

    def pod(self, name, worker, revision="r1", ready=True, **more):
        labels = {DEPLOYMENT: "chat", ROLE: worker.descriptor.role, REVISION: revision, POD_INDEX: "0"}
        port = {"name": ENGINE_PORT_NAME, "containerPort": worker.port}
        containers = [{"name": "engine", "image": "localhost/none", "ports": [port]}]
        self.create("Pod", name, labels | more, spec={"schedulerName": "none", "containers": containers})
        self.report(name, ready, podIP=worker.host, podIPs=[{"ip": worker.host}])

    def report(self, name, ready, **more):
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": str(ready)}], **more}
        self.kubectl("patch", "pod", name, "--subresource=status", "-p", json.dumps({"status": status}))

    def terminate(self, name):
        """Bound to a node that does not exist, a deleted pod stays Terminating."""
        self.create("Binding", name, target={"kind": "Node", "name": f"absent-{self.namespace}"})
        self.kubectl("delete", "pod", name, "--wait=false")

    def remove(self, *names):
        self.kubectl("delete", "pod", *names, "--force", "--ignore-not-found")

    def allow(self):
        self.kubectl(
            "create", "rolebinding", "router", "--role=router", f"--serviceaccount={self.namespace}:router"
        )


class Link:
    """A TCP relay to the API server, which can lose its open connections without a word, or all of them."""

    def __init__(self, api):
        self._api = api
        self._open, self._silent = set(), set()
        self.cut = False

    async def start(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]

    async def stop(self):
        self._server.close()

    def silence(self):
        self._silent |= self._open

    async def _serve(self, reader, writer):
        if self.cut:
            writer.close()
            return
        theirs, back = await asyncio.open_connection(self._api.hostname, self._api.port)
        self._open.add(writer)
        await asyncio.gather(self._copy(reader, back), self._copy(theirs, writer))

    async def _copy(self, reader, writer):
        with suppress(OSError):
            while (data := await reader.read(2**16)) and not self.cut:
                if writer not in self._silent:
                    writer.write(data)
        if writer not in self._silent:
            writer.close()


@pytest.fixture
def chat(kubectl, namespace):
    chat = Deployment(kubectl, namespace)
    chat.kubectl("create", "serviceaccount", "router")
    chat.kubectl("create", "role", "router", "--verb=list,watch", "--resource=pods,controllerrevisions.apps")
    return chat


@pytest.fixture
def link(chat, loop, tmp_path, monkeypatch):  # noqa: F811
    """Gives this process what a router's pod has: a service account's token, and the server's address."""
    view = json.loads(chat.kubectl("config", "view", "--minify", "--flatten", "--raw", "-o", "json"))
    server = view["clusters"][0]["cluster"]
    link = Link(urlsplit(server["server"]))
    asyncio.run_coroutine_threadsafe(link.start(), loop).result()
    (tmp_path / "ca.crt").write_bytes(base64.b64decode(server["certificate-authority-data"]))
    (tmp_path / "token").write_text(chat.kubectl("create", "token", "router").strip())
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(tmp_path / "ca.crt"))
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(link.port))
    monkeypatch.setattr(mirror, "RETRY_SECONDS", (0.1, 0.5))
    yield link
    asyncio.run_coroutine_threadsafe(link.stop(), loop).result()


@pytest.fixture
def discover(chat, link, start):  # noqa: F811
    return lambda: start(0, 0, ready=False, discovery=Discovery("chat", chat.namespace))


@pytest.fixture
def short_watches(monkeypatch):
    monkeypatch.setattr(mirror, "WATCH_SECONDS", 4)
    monkeypatch.setattr(mirror, "ANSWER_SECONDS", 2)


def serve_first_revision(chat, rig):
    workers = [rig.add(FakeWorker(role, runs_whole=False)) for role in ("prefill", "decode")]
    for name, worker in zip("pd", workers, strict=True):
        chat.revision(worker.descriptor.role, "r1", **{ADMITTED: "true"})
        chat.pod(name, worker)
    return workers


def test_a_pod_is_followed_from_its_first_address_to_its_replacement(chat, discover):
    chat.allow()
    rig = discover()
    eventually(lambda: rig.control.get("/ready").is_success)
    assert (rig.states(), rig.http.get("/ready").status_code) == ({}, 503)

    prefill, decode = rig.add(FakeWorker("prefill")), rig.add(FakeWorker("decode"))
    chat.pod("follower", decode, **{POD_INDEX: "1"})
    chat.pod("stranger", decode, **{DEPLOYMENT: "other"})
    for name, worker in (("p", prefill), ("d", decode)):
        chat.revision(worker.descriptor.role, "r1")
        chat.pod(name, worker, ready=name == "p")
    eventually(lambda: rig.states() == {"p": "unverified", "d": "unverified"})
    assert rig.fleet("revision") == ["r1", "r1"]
    assert rig.probe("p", "d").json()["verdict"] == "pass"

    chat.admit("r1")
    eventually(lambda: rig.states() == {"p": "ready", "d": "unready"})
    chat.report("d", True)
    eventually(lambda: rig.states() == {"p": "ready", "d": "ready"})
    decode.script = [fake.pause_stream(fake.finish)]
    chunks = rig.create(stream=True)

    chat.terminate("d")
    eventually(lambda: rig.states() == {"p": "ready", "d": "draining"})
    chat.remove("d")
    eventually(lambda: rig.states() == {"p": "ready"})
    namesake = rig.add(FakeWorker("decode"), "127.0.0.2")
    chat.pod("d", namesake)
    eventually(lambda: rig.states() == {"p": "ready", "d": "ready"})
    assert (rig.text(), len(namesake.calls)) == (TEXT, 1)
    decode.proceed.set()
    assert "".join(chunk.choices[0].text for chunk in chunks) == TEXT


def test_a_silent_watch_is_repaired_and_the_last_view_serves_through_an_outage(
    chat, link, discover, short_watches, caplog
):
    chat.allow()
    rig = discover()
    serve_first_revision(chat, rig)
    eventually(lambda: rig.states() == {"p": "ready", "d": "ready"})

    link.silence()
    chat.pod("d2", rig.add(FakeWorker("decode")))
    eventually(lambda: "TimeoutError" in caplog.text and rig.states().get("d2") == "ready", 20)

    link.cut = True
    chat.remove("d")
    caplog.clear()
    eventually(lambda: "the last view stays in use" in caplog.text, 20)
    assert (rig.states()["d"], rig.text(), rig.control.get("/ready").status_code) == ("ready", TEXT, 200)
    link.cut = False
    eventually(lambda: rig.states() == {"p": "ready", "d2": "ready"}, 20)


def test_a_router_that_is_forbidden_says_so_and_recovers(chat, discover, short_watches, caplog):
    rig = discover()
    serve_first_revision(chat, rig)
    eventually(lambda: "answered 403: 'pods is forbidden" in caplog.text)
    assert [rig.control.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
    chat.allow()
    eventually(lambda: rig.states() == {"p": "ready", "d": "ready"})

    caplog.clear()
    chat.kubectl("delete", "rolebinding", "router")
    eventually(lambda: caplog.text.count("answered 403") >= 2, 20)
    chat.pod("d2", rig.add(FakeWorker("decode")))
    assert (rig.states(), rig.text()) == ({"p": "ready", "d": "ready"}, TEXT)
    chat.allow()
    eventually(lambda: rig.states().get("d2") == "ready")


def test_a_stream_from_a_lost_node_is_resumed_while_a_quiet_one_goes_on(start, monkeypatch):  # noqa: F811
    def nft(script):
        subprocess.run(["nft", script], check=True)

    monkeypatch.setattr(upstream, "SILENT_HOST_SECONDS", 3)
    rig = start(1, 2)
    rig.decodes[0].script = [fake.pause_stream(fake.finish), generating()]
    rig.decodes[1].script = [dying(1)]  # it is never told to proceed, so it only falls silent
    quiet, lost = rig.create(stream=True), rig.create(stream=True)
    chain = "chain input { type filter hook input priority 0; tcp dport %d drop; }"
    nft(f"table inet lost_node {{ {chain % rig.decodes[1].port}; }}")  # in the cluster's own network
    try:
        assert "".join(chunk.choices[0].text for chunk in lost) == TEXT
    finally:
        nft("delete table inet lost_node")
    rig.decode.proceed.set()
    assert "".join(chunk.choices[0].text for chunk in quiet) == TEXT
    assert rig.counts("interruptions") == {"resumed": 1}


async def stream_until(stop, routers, outcomes, turn):
    """One client, whose kept connection is to one router for as long as that lets it be, as via a Service."""
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=20)) as session:
        url = None
        while not stop.is_set():
            turn += 1
            url = url or routers[turn % len(routers)].url
            try:
                body = {"prompt": "Hello", "stream": True}
                async with session.post(f"{url}/v1/completions", json=body) as response:
                    content = await response.read()
            except (aiohttp.ClientError, OSError) as error:
                outcomes[repr(error)] += 1
                url = None
                continue
            outcomes["served" if content.endswith(fake.DONE) and b"error" not in content else content] += 1
            url = None if response.headers.get("connection") == "close" else url


@pytest.mark.slow
def test_no_request_fails_through_a_rollout_and_the_replacement_of_a_router(chat, start):  # noqa: F811
    rig = start(0, 0, ready=False)  # only for its workers
    flags = "--discover", "chat", "--namespace", chat.namespace, "--drain-seconds", "30"

    def bring_up(revision):
        workers = {}
        for role in ("prefill", "decode"):
            chat.revision(role, revision)
            for index in range(2):
                weights = replace(COMPATIBILITY, weights=revision)
                worker = rig.add(FakeWorker(role, compatibility=weights, runs_whole=False))
                worker.habit, workers[f"{role}-{revision}-{index}"] = fake.trickle, worker
                chat.pod(f"{role}-{revision}-{index}", worker, revision)
        chat.admit(revision)
        return workers

    def serve(names):
        return all(
            router.fleet().get(name, {}).get("state") == "ready" for router in routers for name in names
        )

    def drained(name):
        rows = [router.fleet()[name] for router in routers]
        return all((row["state"], row["inflight"]) == ("draining", 0) for row in rows)

    with ExitStack() as stack:
        leaving, staying = RouterProcess(*flags), RouterProcess(*flags)
        routers = [stack.enter_context(leaving), stack.enter_context(staying)]
        old = bring_up("r1")
        eventually(lambda: serve(old))
        stop, outcomes = threading.Event(), Counter()
        stack.callback(stop.set)
        clients = [
            asyncio.run_coroutine_threadsafe(stream_until(stop, routers, outcomes, turn), rig.loop)
            for turn in range(8)
        ]

        new = bring_up("r2")
        eventually(lambda: serve(new))
        for name, worker in old.items():
            chat.terminate(name)
            eventually(lambda name=name: drained(name))
            rig.run(worker.stop())
            rig.workers.remove(worker)
            chat.remove(name)

        routers.append(stack.enter_context(RouterProcess(*flags)))
        eventually(routers[-1].ready)
        leaving.process.terminate()
        eventually(lambda: not leaving.ready())
        routers.remove(leaving)
        assert leaving.process.wait(30) == 0

        stop.set()
        for client in clients:
            client.result(30)
    assert set(outcomes) == {"served"}
    assert all(worker.calls for worker in (*old.values(), *new.values()))
