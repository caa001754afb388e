"""Who belongs to the fleet: pure functions of the command line, or of a cluster's pods and revisions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import msgspec

from kvbaton.protocol import cluster
from kvbaton.protocol.addresses import http_url
from kvbaton.protocol.descriptor import Role

# Why a worker is kept out of rotation, however well it answers polls. The last is the router's own doing.
Hold = Literal["draining", "unverified", "unready", "failing"]


@dataclass(frozen=True, slots=True)
class Listing:
    """One worker that the router should know."""

    id: str
    role: Role
    url: str
    uid: str = ""  # tells a pod from its replacement, which has its name and may have its address
    revision: str | None = None
    hold: Hold | None = None

    def same_worker(self, other: "Listing") -> bool:
        return (self.id, self.role, self.url, self.uid) == (other.id, other.role, other.url, other.uid)


# The fields of Kubernetes' objects that are read. The decoder skips all others without building them.


class Metadata(msgspec.Struct, frozen=True, rename="camel"):
    name: str = ""
    uid: str = ""
    labels: dict[str, str] = {}
    resource_version: str = ""
    deletion_timestamp: str | None = None


class Object(msgspec.Struct, frozen=True):
    metadata: Metadata


class _Port(msgspec.Struct, frozen=True, rename="camel"):
    container_port: int
    name: str = ""


class _Container(msgspec.Struct, frozen=True):
    ports: tuple[_Port, ...] = ()


class _PodSpec(msgspec.Struct, frozen=True):
    containers: tuple[_Container, ...] = ()


class _Condition(msgspec.Struct, frozen=True):
    type: str = ""
    status: str = ""


class _PodStatus(msgspec.Struct, frozen=True, rename={"pod_ip": "podIP"}):
    phase: str = ""
    pod_ip: str = ""
    conditions: tuple[_Condition, ...] = ()


class Pod(Object, frozen=True):
    spec: _PodSpec = _PodSpec()
    status: _PodStatus = _PodStatus()


def of_urls(prefill: Sequence[str], decode: Sequence[str]) -> list[Listing]:
    urls: dict[Role, Sequence[str]] = {"prefill": prefill, "decode": decode}
    return [
        Listing(f"{role}-{index}", role, url.rstrip("/"))
        for role in urls
        for index, url in enumerate(urls[role])
    ]


def of_pods(deployment: str, pods: Iterable[Pod], revisions: Iterable[Object]) -> list[Listing]:
    """The pods of one deployment that serve an engine's API and have an address, prefill's first."""
    admitted = {_revision(each) for each in revisions if each.metadata.labels.get(cluster.ADMITTED) == "true"}
    pods = sorted(pods, key=lambda pod: pod.metadata.name)
    listings = []
    for role in get_args(Role):
        wanted = {cluster.DEPLOYMENT: deployment, cluster.ROLE: role, cluster.POD_INDEX: "0"}
        for pod in pods:
            about = pod.metadata
            if wanted.items() <= about.labels.items() and (url := _url(pod)):
                hold = _hold(pod, _revision(pod) in admitted)
                revision = about.labels.get(cluster.REVISION)
                listings.append(Listing(about.name, role, url, about.uid, revision, hold))
    return listings


def _revision(item: Object) -> tuple[str | None, ...]:
    return tuple(map(item.metadata.labels.get, (cluster.DEPLOYMENT, cluster.ROLE, cluster.REVISION)))


def _url(pod: Pod) -> str | None:
    ports = (port for container in pod.spec.containers for port in container.ports)
    port = next((port.container_port for port in ports if port.name == cluster.ENGINE_PORT_NAME), None)
    ip = pod.status.pod_ip
    # A pod that has ended still shows its address, which may by now be another's.
    if not ip or port is None or pod.status.phase in ("Succeeded", "Failed"):
        return None
    return http_url(ip, port)


def _hold(pod: Pod, admitted: bool) -> Hold | None:
    if pod.metadata.deletion_timestamp:
        return "draining"
    if not admitted:
        return "unverified"
    return None if _Condition("Ready", "True") in pod.status.conditions else "unready"
