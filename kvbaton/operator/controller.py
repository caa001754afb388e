"""The operator's process: kopf watches, and each change wakes the loop of the resource that it concerns.

Only kopf's event handlers are used. Its others would keep their progress in the resource, behind a finalizer.
"""

import asyncio
import logging
import time
from contextlib import AsyncExitStack
from typing import Any

import aiohttp
import kopf
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration

from kvbaton.errors import KvbatonError
from kvbaton.operator.api import WATCHED, Api, ApiError
from kvbaton.operator.reconciler import Reconciler
from kvbaton.operator.router_client import RouterClient
from kvbaton.operator.settings import Settings
from kvbaton.operator.store import Family, Store
from kvbaton.spec.deployment import KIND

log = logging.getLogger(__name__)

_RELIST_SECONDS = 120
_STALE_SECONDS = 3 * _RELIST_SECONDS


class Controller:
    def __init__(self, api: Api, routers: RouterClient, settings: Settings) -> None:
        self._api, self._routers, self._settings = api, routers, settings
        self.store = Store(self._changed)
        self._loops: dict[Family, tuple[Reconciler, asyncio.Task[None]]] = {}
        self._listed: float | None = None

    async def relist(self) -> None:
        for kind, how in WATCHED.items():
            listed = await self._api.list(kind, self._settings.namespace, label_selector=how.selector)
            self.store.relist(kind, *listed)
        # No pass runs on half a picture: it would take the missing half for deleted.
        self._listed = time.monotonic()
        for family in self.store.families():
            self._changed(family)

    async def keep_listing(self) -> None:
        try:
            while True:
                await asyncio.sleep(_RELIST_SECONDS)
                try:
                    await self.relist()
                except ApiError as error:
                    log.error("cannot list: %s", error)
        finally:
            for _, task in self._loops.values():
                task.cancel()

    async def check(self, **_: Any) -> int:
        """For liveness. Returns how many resources it looks after."""
        if self._listed is None or time.monotonic() > self._listed + _STALE_SECONDS:
            raise kopf.PermanentError(f"the cluster has not been listed for {_STALE_SECONDS} s")
        return sum(not task.done() for _, task in self._loops.values())

    async def heard(self, event: kopf.RawEvent, **_: Any) -> None:
        (self.store.drop if event["type"] == "DELETED" else self.store.put)(dict(event["object"]))

    def _changed(self, family: Family) -> None:
        if family in self._loops and not self._loops[family][1].done():
            self._loops[family][0].wake()
        elif self._listed is not None and any(each["kind"] == KIND for each in self.store.family(family)):
            reconciler = Reconciler(family, self.store, self._api, self._routers, self._settings)
            self._loops = {name: loop for name, loop in self._loops.items() if not loop[1].done()}
            self._loops[family] = reconciler, asyncio.create_task(reconciler.run())


async def operate(settings: Settings, health: str | None) -> None:
    """Until SIGTERM or Ctrl-C. `health` is the URL to serve liveness at."""
    async with AsyncExitStack() as stack:
        api = Api(await stack.enter_async_context(await _connect(in_pod=settings.home is not None)))
        session = await stack.enter_async_context(aiohttp.ClientSession()) if settings.home else None
        controller = Controller(api, RouterClient(api, session), settings)
        try:
            await controller.relist()
        except ApiError as error:
            cure = ": install the chart, which holds its definition" if error.status == 404 else ""
            raise KvbatonError(f"cannot list {KIND}s and their objects ({error}){cure}") from None
        stack.callback(asyncio.create_task(controller.keep_listing()).cancel)
        log.info("watching %s", f"namespace {settings.namespace}" if settings.namespace else "all namespaces")
        await kopf.operator(
            **_kopf_setup(controller),
            standalone=True,
            clusterwide=settings.namespace is None,
            namespaces=[settings.namespace] if settings.namespace else [],
            liveness_endpoint=health,
        )


async def _connect(*, in_pod: bool) -> ApiClient:
    try:
        if in_pod:
            config.load_incluster_config()
        else:
            await config.load_kube_config()
    except (config.ConfigException, OSError) as error:
        raise KvbatonError(f"cannot find a cluster ({error}): set KUBECONFIG") from None
    configuration = Configuration.get_default_copy()
    # Or aiohttp would search for a netrc file and proxies at each request, for a third of our CPU time.
    configuration.client_session_kwargs = {"trust_env": False}
    return ApiClient(configuration)


class _NoDiffs(kopf.DiffBaseStorage):
    """kopf would copy every object that it hears of, for the kinds of handler that we do not have."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


def _kopf_setup(controller: Controller) -> dict[str, Any]:
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.scanning.disabled = True  # or it would need to watch all namespaces and definitions
    kopf.on.login(registry=registry)(kopf.login_via_client)
    kopf.on.probe(id="resources", registry=registry)(controller.check)
    for kind, how in WATCHED.items():
        kopf.on.event(how.api_version, how.plural, id=kind, registry=registry)(controller.heard)
        if how.selector:
            settings.watching.label_selectors[how.api_version, how.plural] = how.selector
    return {"registry": registry, "settings": settings}
