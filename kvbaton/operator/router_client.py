"""Asking a router, on its control port, to probe a pair, and to say whom it routes to and how they fare."""

import asyncio
from collections.abc import Sequence

import aiohttp
import msgspec
from yarl import URL

from kvbaton.operator.api import KINDS, Api, ApiError
from kvbaton.operator.names import Object
from kvbaton.operator.routers import Router
from kvbaton.operator.trial import ProbeRequest
from kvbaton.protocol.cluster import ROUTER_CONTROL_PORT
from kvbaton.protocol.probe import ProbeResult
from kvbaton.protocol.stats import FleetStats

_PROBE_SECONDS = 200  # beyond the router's own deadline
_ANSWER_SECONDS = 5


class RouterError(Exception):
    def __init__(self, router: Router, status: int, cause: object) -> None:
        super().__init__(f"the operator cannot ask pod {router.pod} on port {ROUTER_CONTROL_PORT}: {cause}")
        self.status = status  # 0 where no answer came


class RouterClient:
    def __init__(self, api: Api, session: aiohttp.ClientSession | None) -> None:
        """With no `session`, it goes through the API server: outside the cluster, pods cannot be dialled."""
        self._api, self._session = api, session

    async def probe(self, namespace: str, router: Router, request: ProbeRequest) -> ProbeResult:
        """The first result that fails, or else the last."""
        for codec in request.codecs:
            body = {"prefill": request.prefill, "decode": request.decode, "codec": codec}
            result = msgspec.convert(await self._call(namespace, router, "/probe", body), ProbeResult)
            if result.verdict != "pass":
                break
        return result

    async def routed(self, namespace: str, routers: Sequence[Router]) -> set[str] | None:
        """The pods that all of them send requests to. None if there is no router to lose a request."""
        fleets = await asyncio.gather(*(self._call(namespace, router, "/fleet", None) for router in routers))
        used = [{each["id"] for each in fleet["workers"] if each["state"] == "ready"} for fleet in fleets]
        return set.intersection(*used) if used else None

    async def stats(self, namespace: str, router: Router) -> FleetStats | RouterError:
        try:
            return msgspec.convert(await self._call(namespace, router, "/fleet?stats=true", None), FleetStats)
        except msgspec.ValidationError as error:
            return RouterError(router, 200, f"its figures are of another version ({error})")
        except RouterError as error:
            return error

    async def _call(self, namespace: str, router: Router, path: str, body: Object | None) -> Object:
        method, seconds = ("post", _PROBE_SECONDS) if body else ("get", _ANSWER_SECONDS)
        try:
            if self._session is None:
                pod = KINDS["Pod"].path(namespace, f"{router.pod}:{ROUTER_CONTROL_PORT}")
                return await self._api.request(method, f"{pod}/proxy{path}", body, seconds)
            url = URL.build(scheme="http", host=router.address, port=ROUTER_CONTROL_PORT).join(URL(path))
            timeout = aiohttp.ClientTimeout(total=seconds, sock_connect=_ANSWER_SECONDS)
            async with self._session.request(method, url, json=body, timeout=timeout) as answer:
                answer.raise_for_status()
                return msgspec.json.decode(await answer.read(), type=Object)
        except (ApiError, aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise RouterError(router, getattr(error, "status", 0), str(error) or "no answer") from None
