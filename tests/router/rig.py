"""A real router in front of fake workers, on real sockets, run by a loop on another thread."""

import asyncio
import http.client
import json
import socket
import time
from contextlib import AsyncExitStack

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from kvbaton.router.config import RouterConfig
from kvbaton.router.server import serving
from kvbaton.router.workers.roster import Listing
from tests.router.fake_worker import MODEL, SECRET

MESSAGES = [{"role": "user", "content": "Hello"}]


def eventually(condition, seconds=10):
    """The deadline only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def counts(metrics_text, name):
    """One of the router's metrics, as {the label beside model_name: value}, without the zeros."""
    return {
        next(value for label, value in sample.labels.items() if label != "model_name"): sample.value
        for family in text_string_to_metric_families(metrics_text)
        for sample in family.samples
        if family.name == f"kvbaton_router_{name}" and sample.value
    }


class Rig:
    def __init__(self, loop, prefills, decodes, **settings):
        self.loop, self.prefills, self.decodes = loop, prefills, decodes
        self.workers = [*prefills, *decodes]
        self.prefill, self.decode = next(iter(prefills), None), next(iter(decodes), None)
        self._router = AsyncExitStack()
        self.run(self._start(settings))
        key = settings.get("api_key") or "unused"
        # There is no TLS here, and loading the certificates takes longer than most of these tests.
        self.http = httpx.Client(base_url=self.url, headers={"authorization": f"Bearer {key}"}, verify=False)
        self.control = httpx.Client(base_url=self.control_url, verify=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key,
            max_retries=0,
            timeout=10,
            http_client=openai.DefaultHttpxClient(verify=False),
        )

    async def _start(self, settings):
        for worker in self.workers:
            await worker.start()
        sock = socket.create_server(("127.0.0.1", 0))
        self.port = sock.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        urls = [tuple(worker.url for worker in role) for role in (self.prefills, self.decodes)]
        control = socket.create_server(("127.0.0.1", 0))
        self.control_url = f"http://127.0.0.1:{control.getsockname()[1]}"
        config = RouterConfig(*urls, secret=SECRET, **settings)
        self.router = await self._router.enter_async_context(serving(config, sock, control=control))

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(timeout=20)

    def add(self, worker, host="127.0.0.1"):
        """Start a worker that the router has not been told of."""
        self.run(worker.start(host))
        self.workers.append(worker)
        return worker

    def enrol(self, **workers):
        """Tell the router its whole fleet, as discovery does: id=worker, or id=(worker, hold)."""
        entries = {name: each if isinstance(each, tuple) else (each, None) for name, each in workers.items()}
        listings = [Listing(name, w.descriptor.role, w.url, hold=hold) for name, (w, hold) in entries.items()]

        async def enrol():
            self.router.fleet.enrol(listings)

        self.run(enrol())
        eventually(lambda: "starting" not in self.fleet("state"))

    def beat(self, count):
        """So many of the fleet's seconds pass, in each of which a worker that can answers a poll."""
        fleet = self.router.fleet
        stuck = {worker.url for worker in self.workers if worker.frozen or worker.control_hangs}

        async def beat():
            for _ in range(count):
                fleet.beat()
                members = (member for member in fleet.members.values() if member.listing.url not in stuck)
                await asyncio.gather(*map(fleet.refresh, members))

        self.run(beat())

    def holdings(self):
        """The names of the router's tasks that serve a request, and the workers with calls open."""

        async def look():
            names = [task.get_coro().__qualname__ for task in asyncio.all_tasks()]
            ours = [name for name in names if name.startswith(("PrefillLeg.", "RequestResponseCycle."))]
            return [*ours, *self.router.fleet._upstream.calls._open]

        return self.run(look())

    def stop_router(self):
        self.run(self._router.aclose())

    def close(self):
        """Returns a future, since uvicorn takes longer to stop than most of these tests to run."""

        async def stop():
            await self._router.aclose()
            for worker in self.workers:
                await worker.stop()

        self.client.close()
        self.http.close()
        self.control.close()
        return asyncio.run_coroutine_threadsafe(stop(), self.loop)

    def fleet(self, column):
        return [row[column] for row in self.control.get("/fleet").json()["workers"]]

    def states(self):
        return {row["id"]: row["state"] for row in self.control.get("/fleet").json()["workers"]}

    def probe(self, prefill, decode):
        return self.control.post("/probe", json={"prefill": prefill, "decode": decode})

    def counts(self, name):
        return counts(self.http.get("/metrics").text, name)

    def idle(self):
        return not any(self.fleet("inflight"))

    def create(self, chat=False, **fields):
        if chat:
            return self.client.chat.completions.create(model=MODEL, messages=MESSAGES, **fields)
        return self.client.completions.create(model=MODEL, **{"prompt": "Hello"} | fields)

    def text(self, chat=False, stream=False, **fields):
        result = self.create(chat, stream=stream, **fields)
        if not stream:
            return result.choices[0].message.content if chat else result.choices[0].text
        choices = [choice for chunk in result for choice in chunk.choices]
        return "".join(choice.delta.content if chat else choice.text for choice in choices)

    def post(self, content, path="/v1/completions", **headers):
        return self.http.post(path, content=content, headers={"content-type": "application/json", **headers})

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=10)

    def begin(self, **fields):
        """Send a request, and leave its connection to the caller."""
        connection = self.connect()
        body = json.dumps({"prompt": "Hello"} | fields)
        connection.request("POST", "/v1/completions", body, {"content-type": "application/json"})
        return connection
