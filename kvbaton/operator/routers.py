"""A resource's router pods as they are observed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kvbaton.operator.names import Object
from kvbaton.operator.problems import Problem, condition, containers, pod_problem, worst
from kvbaton.operator.router_objects import ROUTER
from kvbaton.protocol.cluster import REVISION, ROLE


@dataclass(frozen=True)
class Router:
    pod: str
    address: str
    ready: bool
    current: bool  # whether it matches the spec


@dataclass(frozen=True)
class Routers:
    running: tuple[Router, ...]
    problem: Problem | None  # None when all that the spec asks for are ready, and no others are left

    @property
    def ready(self) -> list[Router]:
        return [router for router in self.running if router.ready]

    @property
    def prober(self) -> Router | None:
        """It need not be ready: it may be waiting for the engines on trial."""
        return max(self.running, key=lambda router: (router.ready, router.current), default=None)


def observe_routers(
    deployment: Object, pods: Iterable[Object], warnings: Mapping[str, str], *, revision: str, replicas: int
) -> Routers:
    """`deployment` is the live one, or empty."""
    ours = [pod for pod in pods if pod["metadata"]["labels"].get(ROLE) == ROUTER and not _over(pod)]
    ours.sort(key=lambda pod: pod["metadata"]["name"])
    current = [pod for pod in ours if pod["metadata"]["labels"].get(REVISION) == revision]
    running = tuple(
        Router(pod["metadata"]["name"], pod["status"]["podIP"], not pod_problem(pod, {}), pod in current)
        for pod in ours
        if pod.get("status", {}).get("podIP")
        and any("running" in c.get("state", {}) for c in containers(pod))
    )
    problems = [pod_problem(pod, warnings) for pod in current]
    if (refused := condition(deployment, "ReplicaFailure")).get("status") == "True":
        problems.append(Problem("Refused", refused.get("message", "")))
    if len(current) < replicas or len(current) < len(ours):
        problems.append(Problem("Loading", f"{len(current)} of {replicas} router pods match the spec"))
    return Routers(running, worst(problems))


def _over(pod: Object) -> bool:
    return "deletionTimestamp" in pod["metadata"] or pod.get("status", {}).get("phase") == "Failed"
