"""A local copy of some Kubernetes objects, kept by a list and a watch in turn.

Every watch is short and is followed by a fresh list, so one mechanism repairs a missed event, an expired
resource version and a connection that has gone silent. The client's own informer runs on threads, and its
typed calls import and build a model for every field; this reads the raw bytes on the router's loop.
"""

import asyncio
import logging
import os
import random
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

import aiohttp
import msgspec
from kubernetes.aio import client, config

from kvbaton.errors import KvbatonError
from kvbaton.router.workers.roster import Metadata, Object

log = logging.getLogger(__name__)

WATCH_SECONDS = 60  # at most, and half of it at least, so that routers do not list in step
ANSWER_SECONDS = 10  # for a list, and for a watch beyond its own end
RETRY_SECONDS = (0.25, 10.0)  # the first pause after a failure, and the longest

T = TypeVar("T", bound=Object)


class _List(msgspec.Struct):
    metadata: Metadata
    items: list[msgspec.Raw]


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Status(msgspec.Struct):
    code: int = 0
    message: str = ""


class _RefusedError(Exception):
    def __init__(self, code: int, document: bytes, retry_after: str = "") -> None:
        try:
            message = msgspec.json.decode(document, type=_Status).message
        except ValueError:
            message = document.decode(errors="replace")
        super().__init__(f"the API server answered {code}: {message[:300]!r}")
        self.code = code
        self.retry_after = min(int(retry_after), WATCH_SECONDS) if retry_after.isdecimal() else 0


async def credentials() -> client.Configuration:
    """The pod's service account, or else the kubeconfig, as they are now."""
    settings = client.Configuration()
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(settings)
        else:
            path = os.environ.get("KUBECONFIG") or None
            await config.load_kube_config(path, client_configuration=settings, persist_config=False)
    except Exception as error:  # the loaders pass on whatever reading and parsing raise
        cure = "mount a service account's token in the pod, or outside one set KUBECONFIG"
        raise KvbatonError(f"no credentials for Kubernetes ({error}): {cure}") from error
    return settings


class Mirror(Generic[T]):
    def __init__(self, kind: type[T], path: str, selector: str, changed: Callable[[], None]) -> None:
        self.objects: dict[str, T] | None = None  # by name; None until the first list
        self._decode = msgspec.json.Decoder(kind).decode
        self._path = path
        self._selector = selector
        self._changed = changed
        self._problem: str | None = None

    async def run(self) -> None:
        """Until cancelled. Through any failure, `objects` stays as it was last seen."""
        shortest, longest = RETRY_SECONDS
        pause = shortest
        while True:
            began, asked = time.monotonic(), 0
            try:
                # Credentials are read for each round, since tokens and certificates rotate.
                async with client.ApiClient(await credentials()) as api:
                    await self._watch(api, await self._list(api))
            except _RefusedError as refusal:
                asked = refusal.retry_after
                if refusal.code != 410:  # an expired version only calls for the next list
                    self._report(str(refusal))
            except Exception as error:  # nothing may end this task, or the view would freeze unseen
                self._report(f"{type(error).__name__}: {error}".rstrip(": "))
            if time.monotonic() - began >= WATCH_SECONDS / 4:
                pause = shortest
            await asyncio.sleep(max(asked, pause * random.uniform(0.5, 1)))
            pause = min(2 * pause, longest)

    async def _list(self, api: client.ApiClient) -> str:
        # With no resource version: a lagging API server could otherwise turn the view back.
        async with self._get(api, ANSWER_SECONDS) as response:
            found = msgspec.json.decode(await response.read(), type=_List)
        self.objects = {item.metadata.name: item for item in map(self._decode, found.items)}
        self._changed()
        return found.metadata.resource_version

    async def _watch(self, api: client.ApiClient, version: str) -> None:
        assert self.objects is not None
        seconds = random.randint(WATCH_SECONDS // 2, WATCH_SECONDS)
        query = {"watch": "true", "resourceVersion": version, "timeoutSeconds": seconds}
        async with self._get(api, seconds + ANSWER_SECONDS, **query) as response:
            if self._problem:
                log.info("Watching %s again", self._path)
                self._problem = None
            async for line in response.content:
                event = msgspec.json.decode(line, type=_Event)
                if event.type == "ERROR":
                    status = bytes(event.object)
                    raise _RefusedError(msgspec.json.decode(status, type=_Status).code, status)
                item = self._decode(event.object)
                if event.type == "DELETED":
                    self.objects.pop(item.metadata.name, None)
                elif event.type in ("ADDED", "MODIFIED"):
                    self.objects[item.metadata.name] = item
                self._changed()

    @asynccontextmanager
    async def _get(
        self, api: client.ApiClient, seconds: float, **query: object
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        request = await api.param_serialize(
            "GET",
            self._path,
            query_params=[("labelSelector", self._selector), *query.items()],
            header_params={"Accept": "application/json"},
            auth_settings=["BearerToken"],
        )
        timeout = aiohttp.ClientTimeout(total=seconds, connect=ANSWER_SECONDS)
        async with (await api.call_api(*request, _request_timeout=timeout)).response as response:
            if response.status != 200:
                retry_after = response.headers.get("Retry-After", "")
                raise _RefusedError(response.status, await response.read(), retry_after)
            yield response

    def _report(self, problem: str) -> None:
        if problem != self._problem:
            meanwhile = "no worker is known yet" if self.objects is None else "the last view stays in use"
            log.warning("Cannot watch %s, so %s. Retrying after: %s", self._path, meanwhile, problem)
        self._problem = problem
