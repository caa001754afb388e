"""The calls that the operator makes to the API server, on plain dictionaries."""

import asyncio
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec
from kubernetes.aio.client import ApiClient
from kubernetes.aio.dynamic import DynamicClient
from kubernetes.aio.dynamic.exceptions import DynamicApiError

from kvbaton.operator.names import Object
from kvbaton.protocol.cluster import ADMITTED, MANAGED_BY, MANAGER
from kvbaton.spec.deployment import API_VERSION, KIND, PLURAL

_TIMEOUT_SECONDS = 30
_CONCURRENCY = 16
_OURS = f"{MANAGED_BY}={MANAGER}"


@dataclass(frozen=True)
class Kind:
    api_version: str
    plural: str
    selector: str | None = _OURS  # of those that are watched

    def path(self, namespace: str | None, name: str = "") -> str:
        root = "apis" if "/" in self.api_version else "api"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"/{root}/{self.api_version}{scope}/{self.plural}/{name}".rstrip("/")


WATCHED = {
    KIND: Kind(API_VERSION, PLURAL, None),
    "Pod": Kind("v1", "pods"),
    "StatefulSet": Kind("apps/v1", "statefulsets"),
    # StatefulSets make revisions of their own, with their pods' labels.
    "ControllerRevision": Kind("apps/v1", "controllerrevisions", f"{_OURS},{ADMITTED}"),
    "Deployment": Kind("apps/v1", "deployments"),
    "Service": Kind("v1", "services"),
    "ServiceAccount": Kind("v1", "serviceaccounts"),
    "Role": Kind("rbac.authorization.k8s.io/v1", "roles"),
    "RoleBinding": Kind("rbac.authorization.k8s.io/v1", "rolebindings"),
    "PodDisruptionBudget": Kind("policy/v1", "poddisruptionbudgets"),
    "NetworkPolicy": Kind("networking.k8s.io/v1", "networkpolicies"),
}
KINDS = WATCHED | {
    "Secret": Kind("v1", "secrets"),
    "Event": Kind("v1", "events"),
    "PodGroup": Kind("scheduling.volcano.sh/v1beta1", "podgroups"),  # a cluster may lack it
}


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status  # 0 where no answer came

    @property
    def refusal(self) -> bool:
        """Whether the same request would meet the same answer."""
        # A field that does not exist is answered with 500, and so is a webhook that fails.
        return self.status in (400, 403, 404, 413, 422, 500)


class _Status(msgspec.Struct):
    message: str


class Api:
    def __init__(self, client: ApiClient) -> None:
        # Never asked to discover kinds, which would need a writable disk.
        self._client = DynamicClient(client)
        self._turns = asyncio.Semaphore(_CONCURRENCY)
        self.backlog = 0  # calls that are under way, or wait for their turn

    async def list(self, kind: str, namespace: str | None, **selectors: Any) -> tuple[list[Object], int]:
        """The objects, and the resource version that they are as new as."""
        found = await self._call("get", KINDS[kind].path(namespace), **selectors)
        stated = {"apiVersion": KINDS[kind].api_version, "kind": kind}
        return [stated | item for item in found["items"]], int(found["metadata"]["resourceVersion"])

    async def get(self, like: Object) -> Object | None:
        try:
            return await self._call("get", _path(like))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def create(self, new: Object) -> Object:
        return await self._call("post", KINDS[new["kind"]].path(new["metadata"]["namespace"]), new)

    async def apply(self, wanted: Object, subresource: str = "") -> Object:
        return await self._call(
            "patch",
            _path(wanted) + subresource,
            wanted,
            content_type="application/apply-patch+yaml",
            field_manager=MANAGER,
            force_conflicts=True,
        )

    async def delete(self, found: Object) -> None:
        options = {"propagationPolicy": "Background", "preconditions": {"uid": found["metadata"]["uid"]}}
        try:
            await self._call("delete", _path(found), options)
        except ApiError as error:
            if error.status not in (404, 409):  # it has gone already
                raise

    async def request(
        self, method: str, path: str, body: Object | None, seconds: float, **params: Any
    ) -> Object:
        try:
            async with asyncio.timeout(seconds):
                answer = await self._client.request(method, path, body, serialize=False, **params)
                return msgspec.json.decode(await answer.read(), type=Object)
        except DynamicApiError as error:
            raise ApiError(error.status, _message(error)) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(0, f"the API server did not answer: {error!r}") from None

    async def _call(self, method: str, path: str, body: Object | None = None, **params: Any) -> Object:
        self.backlog += 1
        try:
            async with self._turns:
                return await self.request(method, path, body, _TIMEOUT_SECONDS, **params)
        finally:
            self.backlog -= 1


def _path(of: Object) -> str:
    return KINDS[of["kind"]].path(of["metadata"]["namespace"], of["metadata"]["name"])


def _message(error: DynamicApiError) -> str:
    try:
        return msgspec.json.decode(error.body or b"", type=_Status).message
    except ValueError:
        return f"{error.status} {error.reason}"
