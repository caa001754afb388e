"""Which of a role's engines to start and which to stop next. It remembers nothing between passes.

A revision is *on trial* until a probe through it has passed. It then runs beside the engines that serve, or,
where the role's strategy leaves no other way, *displaces* some. Once admitted, it replaces them in steps.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from kvbaton.operator.groups import Group
from kvbaton.operator.revision import Revision
from kvbaton.spec.deployment import Workers

# How far the other role is: no engine of its target is proven to pair with ours; several old ones still
# serve; or at most one does.
Partner = Literal["unverified", "replacing", "replaced"]


@dataclass(frozen=True)
class Fleet:
    """One role: what the spec asks of it, and what there is."""

    workers: Workers
    target: Revision
    others: Mapping[str, Revision]  # by id
    groups: tuple[Group, ...]
    refusal: str = ""  # why the API server would not take one of the target's objects

    @property
    def live(self) -> list[Group]:
        return [group for group in self.groups if not group.leaving and not group.lost]

    @property
    def draining(self) -> list[Group]:
        """Those of other revisions that still hold devices on their way out."""
        return [g for g in self.groups if g.leaving and not g.lost and g.revision != self.target.id]

    @property
    def new(self) -> list[Group]:
        return [group for group in self.live if group.revision == self.target.id]

    @property
    def old(self) -> list[Group]:
        """Those of other revisions that have been admitted."""
        return [g for g in self.live if g.revision in self.others and self.others[g.revision].admitted]

    @property
    def serving(self) -> list[Group]:
        return [group for group in self.old + (self.new if self.target.admitted else []) if group.ready]

    @property
    def fallback(self) -> Revision | None:
        """The revision that serves while the target is on trial."""
        if self.target.admitted:
            return None
        admitted = [revision for revision in self.others.values() if revision.admitted]
        return max(admitted, key=lambda each: each.recency, default=None)

    @property
    def surge(self) -> int:
        return 0 if self.workers.strategy == "Recreate" else self.workers.max_surge

    @property
    def floor(self) -> int:
        """How many engines must keep serving. Only Recreate may stop the last."""
        if self.workers.strategy == "Recreate":
            return 0
        return max(1, self.workers.replicas - self.workers.max_unavailable)

    @property
    def cramped(self) -> bool:
        """Whether a new engine can start only once an old one has stopped."""
        return not self.surge or any(map(_unplaced, self.new))

    @property
    def needs_to_displace(self) -> bool:
        may = self.fallback is not None and self.floor < self.workers.replicas
        return may and (self.cramped or bool(self.target.notes.displacing))


@dataclass(frozen=True)
class Step:
    start: tuple[Revision, ...] = ()  # an engine of each
    stop: tuple[Group, ...] = ()
    waiting: str = ""  # why the rollout cannot go on by itself


def next_step(fleet: Fleet, *, partner: Partner, routed: Collection[str] | None = None) -> Step:
    """`routed` holds the pods that every router sends requests to. Left out, readiness stands for it."""
    wanted = fleet.new + fleet.old
    # What was never admitted and is no longer asked for has no claim to anything.
    strays = [group for group in fleet.groups if not group.leaving and group not in wanted]
    fallback = fleet.fallback
    step = _try(fleet, fallback, routed) if fallback else _replace(fleet, partner, routed)
    return Step(step.start, (*strays, *step.stop), step.waiting)


def _try(fleet: Fleet, fallback: Revision, routed: Collection[str] | None) -> Step:
    replicas, notes = fleet.workers.replicas, fleet.target.notes
    displacing = notes.displacing and fleet.needs_to_displace
    keep = fleet.floor if displacing else replicas
    tried = 0 if notes.failure else replicas - keep if displacing else min(1, fleet.surge)
    old, new = _best_first(fleet.old, routed, fallback), _best_first(fleet.new, routed)
    stop = old[keep:] + new[tried:]
    if displacing and (old[keep:] or fleet.draining):
        # Those that found no room start afresh when there is some, and so does their deadline.
        stop, room = stop + list(filter(_unplaced, new[:tried])), 0
    else:
        room = replicas + fleet.surge - len(old + new + fleet.draining)
    start = [fallback] * (keep - len(old)) + [fleet.target] * min(tried - len(new), room)
    return Step(tuple(start), tuple(stop), "" if displacing or notes.failure else _why_waiting(fleet))


def _replace(fleet: Fleet, partner: Partner, routed: Collection[str] | None) -> Step:
    replicas = fleet.workers.replicas
    old, new = _best_first(fleet.old, routed), _best_first(fleet.new, routed)
    proven = sum(group.ready and (routed is None or group.leader in routed) for group in new[:replicas])
    keep, most = max(0, fleet.floor - proven), replicas + fleet.surge
    if new and partner != "replaced":
        keep = max(1, keep)  # it may be the only one that the other role's old engines can pair with
    if partner != "replaced" and fleet.floor < replicas:
        most = replicas  # on a full fleet, a surge would take the room that the other role makes for itself
    wanted = min(replicas, max(1, most - len(old[:keep])))
    stop = old[keep:] + [group for group in new[wanted:replicas] if not group.ready] + new[replicas:]
    start = [fleet.target] * min(wanted - len(new), most - len(old + new + fleet.draining))
    stuck = old and not (start or stop or fleet.draining) and fleet.floor == replicas
    return Step(tuple(start), tuple(stop), _why_waiting(fleet) if stuck else "")


def _why_waiting(fleet: Fleet) -> str:
    if not fleet.cramped:
        return ""
    role = fleet.target.role
    if fleet.floor < fleet.workers.replicas:
        return f"{role}'s engines are replaced once the other role has a ready engine to verify the new with"
    cause = "there is no room for another engine" if fleet.surge else f"{role}.maxSurge is 0"
    if fleet.workers.replicas == 1:
        return f"{cause}, and {role}'s last engine stops first only if {role}.strategy is Recreate"
    return f"{cause}, and an old engine stops first only if {role}.maxUnavailable is at least 1"


def _unplaced(group: Group) -> bool:
    return group.problem is not None and group.problem.reason in ("Unschedulable", "HalfPlaced")


def _best_first(
    groups: Iterable[Group], routed: Collection[str] | None, preferred: Revision | None = None
) -> list[Group]:
    """In the order of their claim to stay. One that routers hold out of rotation may well have ready pods."""
    favourite = preferred.id if preferred else None

    def claim(g: Group) -> tuple[bool, bool, bool, bool, int, str]:
        unused = routed is not None and g.leader not in routed
        return not g.ready, unused, _unplaced(g), g.revision != favourite, g.slot, g.name

    return sorted(groups, key=claim)
