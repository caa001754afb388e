"""An engine group as it is observed: the pods that start, fail and drain as one."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from kvbaton.operator.names import Object, Owner, digest, seconds
from kvbaton.operator.problems import Problem, condition, containers, pod_problem, worst
from kvbaton.operator.revision import Revision
from kvbaton.protocol.cluster import ENGINE, REVISION, ROLE

PARKED = "kvbaton.io/parked"

# Past the end of its grace period, for the kubelet to report that a pod has gone.
_REPORT_SECONDS = 30


@dataclass(frozen=True)
class Group:
    name: str
    role: str
    revision: str
    created: float
    problem: Problem | None  # None when every pod is ready
    uid: str = ""  # its StatefulSet's
    leaving: bool = False  # the StatefulSet has been deleted, and its pods drain
    lost: bool = False  # a pod outlived its grace period, as on a dead node, so its name cannot be reused
    restarts: int = 0  # of the container that has had the most
    startup: float = 0  # seconds that its slowest pod took to become ready. 0 after a restart
    half_placed: float | None = None  # since when some pods hold devices while others find none
    parked: float | None = None  # since when it has had no pods, to give those devices back

    @classmethod
    def planned(cls, owner: Owner, revision: Revision, taken: Iterable["Group"], now: float) -> "Group":
        """A new one, in the revision's first free slot."""
        slots = {group.slot for group in taken if group.revision == revision.id}
        name = f"{revision.name(owner)}-{min(set(range(len(slots) + 1)) - slots)}"
        return cls(
            name, revision.role, revision.id, now, Problem("Starting", f"engine {name} has no pods yet")
        )

    @property
    def ready(self) -> bool:
        return self.problem is None and not self.leaving

    @property
    def slot(self) -> int:
        return int(self.name.rpartition("-")[2])

    @property
    def leader(self) -> str:
        """The pod that serves its API, which is how routers know it."""
        return f"{self.name}-0"


def observe_groups(
    stateful_sets: Iterable[Object], pods: Iterable[Object], warnings: Mapping[str, str], now: float
) -> list[Group]:
    members = defaultdict(list)
    for pod in sorted(pods, key=lambda pod: pod["metadata"]["name"]):
        if name := pod["metadata"]["labels"].get(ENGINE):
            members[name].append(pod)
    sets = {each["metadata"]["name"]: each for each in stateful_sets}
    return [_group(name, sets.get(name), members[name], warnings, now) for name in sorted({*sets, *members})]


def _group(
    name: str, stateful_set: Object | None, pods: list[Object], warnings: Mapping[str, str], now: float
) -> Group:
    metadata = (stateful_set or pods[0])["metadata"]
    ends = [seconds(end) for pod in pods if (end := pod["metadata"].get("deletionTimestamp"))]
    group = Group(
        name,
        role=metadata["labels"].get(ROLE, ""),
        revision=metadata["labels"].get(REVISION, ""),
        created=seconds(metadata["creationTimestamp"]),
        problem=worst(pod_problem(pod, warnings) for pod in pods),
        leaving=stateful_set is None or "deletionTimestamp" in metadata,
        lost=any(now > end + _REPORT_SECONDS for end in ends),
        restarts=max((each.get("restartCount", 0) for pod in pods for each in containers(pod)), default=0),
        half_placed=_half_placed(pods),
    )
    if stateful_set is None:
        return group
    if pods and group.ready and not group.restarts:
        group = replace(group, startup=max(map(_startup, pods)))
    uid, parked = metadata["uid"], metadata.get("annotations", {}).get(PARKED)
    if parked:
        found = "could not place all its pods, so it gave its devices back and will try again"
        return replace(
            group, uid=uid, parked=seconds(parked), problem=Problem("HalfPlaced", f"{name} {found}")
        )
    if len(pods) >= max(1, stateful_set["spec"]["replicas"]):
        return replace(group, uid=uid)
    missing = Problem("Starting", f"engine {name} has no pods yet", uid)
    if uid in warnings:
        missing = Problem("Refused", warnings[uid], uid)
    return replace(group, uid=uid, problem=worst([missing, group.problem]))


def _startup(pod: Object) -> float:
    created = pod["metadata"]["creationTimestamp"]
    return seconds(condition(pod, "Ready").get("lastTransitionTime", created)) - seconds(created)


def _half_placed(pods: list[Object]) -> float | None:
    placed = [condition(pod, "PodScheduled") for pod in pods]
    if {"True", "False"} <= {each.get("status") for each in placed}:
        return max(seconds(each["lastTransitionTime"]) for each in placed if each)
    return None


def parking(group: Group, deadline: float, now: float) -> Group:
    """Give a half-placed group's devices back, and let it try again later."""
    if group.parked:
        # Two groups that each held half of what the other needs must not come back together.
        wait = deadline * (1 + int(digest(group.uid), 16) / 16**8) / 2
        return replace(group, parked=None) if now > group.parked + wait else group
    if group.half_placed and now > group.half_placed + deadline:
        return replace(group, parked=now)
    return group
