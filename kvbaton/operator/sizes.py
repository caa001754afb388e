"""How many engines each role is to have. The spec says, unless the role is autoscaled.

An autoscaled role's count is kept in the status. It then outlives the operator, and nobody's manifest differs
from what is stored.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kvbaton.capacity.scaling import Bounds, Policy, Replicas, Step, share
from kvbaton.capacity.sizing import Targets
from kvbaton.operator.conditions import PAUSE, Verdict
from kvbaton.operator.events import Event
from kvbaton.operator.names import Object, seconds, timestamp
from kvbaton.operator.rollout import Fleet
from kvbaton.operator.routers import Router
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.deployment import Spec
from kvbaton.spec.status import Scaling

# Once autoscaling is off, between the steps down to `replicas`, which may date from before any load.
RELEASE_SECONDS = 300

_MISSING = "MetricsMissing"


@dataclass(frozen=True)
class Question:
    """All that the autoscaler needs besides the routers' figures."""

    policy: Policy
    replicas: Mapping[Role, Replicas]
    routers: tuple[Router, ...]


@dataclass(frozen=True)
class Advice:
    steps: tuple[Step, ...] = ()
    holding: str | None = None  # why the load is not followed. Empty if it is, and None until that is known


@dataclass(frozen=True)
class Sizes:
    spec: Spec
    stored: Object  # the status
    fleets: Mapping[Role, Fleet]  # in which `workers.replicas` is the count that holds
    records: Mapping[Role, Scaling]  # of the roles whose count is not the spec's to say
    events: tuple[Event, ...] = ()
    paused: bool = False

    def question(self, fleets: Mapping[Role, Fleet], routers: Sequence[Router]) -> Question | None:
        """None while there is no load to follow. `fleets` are ours, as their trial has left them."""
        policy = _policy(self.spec, fleets)
        if not policy or self.paused or not routers or not all(fleet.serving for fleet in fleets.values()):
            return None
        replicas = {role: _replicas(self.spec, fleet) for role, fleet in fleets.items()}
        return Question(policy, replicas, tuple(routers))

    def verdict(self, advice: Advice, *, asked: bool) -> Verdict | None:
        stated = self.spec.autoscaling
        if self.paused:
            return PAUSE if stated or self.records else None
        if released := [
            f"{role} is no longer autoscaled, and goes down to its replicas, {record.spec_replicas}, by one "
            f"engine every {RELEASE_SECONDS} s: change {role}.replicas to set its size at once"
            for role, record in self.records.items()
            if record.next_step_time
        ]:
            return Verdict("False", "TurnedOff", "; ".join(released))
        if stated is None:
            return None
        if not asked:
            return Verdict("False", "WaitingForEngines", "the load is followed once requests are served")
        # An operator that has just started goes by the last one's word, and so writes nothing.
        last = (each["message"] for each in self.stored.get("conditions", ()) if each["reason"] == _MISSING)
        if holding := next(last, "") if advice.holding is None else advice.holding:
            return Verdict("False", _MISSING, holding)
        ranges = ("{} to {} {}".format(*self.spec.replica_range(role), role) for role in self.records)
        targets = f"a first token within {stated.first_token} and token gaps within {stated.token_gap}"
        return Verdict("True", "FollowingLoad", f"{' and '.join(ranges)} engines, for {targets}")


def sizes(
    spec: Spec, stored: Object, fleets: Mapping[Role, Fleet], advice: Advice, now: float, *, paused: bool
) -> Sizes:
    """`stored` is the status."""
    found = {role: stored.get(role, {}).get("scaling") for role in fleets}
    before = {role: Scaling.model_validate(record) for role, record in found.items() if record}
    if paused:
        return Sizes(spec, stored, _resized(fleets, before), before, paused=True)

    records: dict[Role, Scaling] = {}
    events: list[Event] = []
    for role, record in before.items():
        stated = spec.workers(role).replicas
        if not _is_scaled(spec, role):
            kept, told = _released(role, record, stated, now)
            records |= {role: kept} if kept else {}
            events += told
        elif stated != record.spec_replicas:
            cure = f"change autoscaling.{role}, or remove it to scale by hand or by another autoscaler"
            said = f"{role}.replicas is now {stated}, but {role} is autoscaled: {cure}"
            events.append(Event("ReplicasIgnored", said, warning=True))
    if policy := _policy(spec, _resized(fleets, records)):
        wanted = {role: _start(fleets[role], before.get(role)) for role in fleets if _is_scaled(spec, role)}
        chosen, told = _chosen(spec, policy, wanted, advice)
        records |= chosen
        # A new resource has no count yet that a step could be from.
        events += told if any(fleet.groups for fleet in fleets.values()) else []
    return Sizes(spec, stored, _resized(fleets, records), records, tuple(events))


def _is_scaled(spec: Spec, role: Role) -> bool:
    return bool(spec.autoscaling and spec.autoscaling.bounds(role))


def _policy(spec: Spec, fleets: Mapping[Role, Fleet]) -> Policy | None:
    if (stated := spec.autoscaling) is None:
        return None
    roles = {}
    for role, fleet in fleets.items():
        least, most = spec.replica_range(role) if _is_scaled(spec, role) else (fleet.workers.replicas,) * 2
        # Larger engines that are only on trial must not squeeze those that serve out of the budget.
        roles[role] = Bounds(least, most, (fleet.fallback.spec if fleet.fallback else spec).ranks(role))
    targets = Targets(stated.first_token_seconds, stated.token_gap_seconds)
    return Policy(roles, targets, stated.max_devices, stated.scale_down_seconds)


def _start(fleet: Fleet, record: Scaling | None) -> int:
    """With no record, as when autoscaling is turned on or the status was lost, the engines that there are."""
    admitted = fleet.old + (fleet.new if fleet.target.admitted else [])
    return record.replicas if record else len(admitted) or fleet.workers.replicas


def _chosen(
    spec: Spec, policy: Policy, wanted: Mapping[Role, int], advice: Advice
) -> tuple[dict[Role, Scaling], list[Event]]:
    """Bounds and the budget hold at once, whatever the advice and whether or not there is any."""
    steps = {step.role: step for step in advice.steps if wanted.get(step.role) == step.before}
    wishes = {role: bounds.least for role, bounds in policy.roles.items()} | dict(wanted)
    counts = share(policy, wishes | {role: step.after for role, step in steps.items()})
    records, events = {}, []
    for role, old in wanted.items():
        new, (least, most) = counts[role], spec.replica_range(role)
        records[role] = Scaling.model_validate({"replicas": new, "specReplicas": spec.workers(role).replicas})
        if new == old:
            continue
        limit = "minReplicas" if old < least else "maxReplicas" if new == most else "maxDevices"
        told = f"Scaling {role} from {old} to {new}, to keep to {limit}."
        events.append(
            _scaled(old, new, step.why if (step := steps.get(role)) and step.after == new else told)
        )
    return records, events


def _released(role: Role, record: Scaling, stated: int, now: float) -> tuple[Scaling | None, list[Event]]:
    """A role that is no longer autoscaled. A `replicas` that is set from then on is obeyed at once."""
    count, due = record.replicas, record.next_step_time
    if stated != record.spec_replicas or stated >= count:
        count = stated
    elif due and now >= seconds(due):
        count, due = count - 1, None
    told = (
        f"Scaling {role} from {record.replicas} to {count}: it is not autoscaled, and replicas is {stated}."
    )
    kept = record.model_copy(
        update={"replicas": count, "next_step_time": due or timestamp(now + RELEASE_SECONDS)}
    )
    events = [_scaled(record.replicas, count, told)] if count != record.replicas else []
    return None if count == stated else kept, events


def _scaled(before: int, after: int, message: str) -> Event:
    return Event("ScaledUp" if after > before else "ScaledDown", message)


def _resized(fleets: Mapping[Role, Fleet], records: Mapping[Role, Scaling]) -> dict[Role, Fleet]:
    resized = dict(fleets)
    for role, record in records.items():
        workers = fleets[role].workers.model_copy(update={"replicas": record.replicas})
        resized[role] = replace(fleets[role], workers=workers)
    return resized


def _replicas(spec: Spec, fleet: Fleet) -> Replicas:
    # A longer time is no start-up: that pod has lost its readiness since, and regained it.
    timed = [group for group in fleet.serving if 0 < group.startup <= spec.startup_seconds]
    return Replicas(
        wanted=fleet.workers.replicas,
        ready=len(fleet.serving),
        draining=sum(group.leaving and not group.lost for group in fleet.groups),
        startup=max(timed, key=lambda group: group.created).startup if timed else None,
    )
