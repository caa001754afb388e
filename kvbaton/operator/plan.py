"""One pass over one resource, as a pure function from what is observed to what should be."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pydantic import ValidationError

from kvbaton.operator import revision
from kvbaton.operator.engine_objects import engine_objects
from kvbaton.operator.events import Event
from kvbaton.operator.groups import Group, observe_groups, parking
from kvbaton.operator.names import PAUSED, Object, Owner
from kvbaton.operator.problems import Problem, worst
from kvbaton.operator.revision import Revision
from kvbaton.operator.rollout import Fleet, Step, next_step
from kvbaton.operator.router_objects import router_deployment, router_name, router_revision, router_rights
from kvbaton.operator.routers import Router, Routers, observe_routers
from kvbaton.operator.settings import Settings
from kvbaton.operator.shared_objects import engines_service, shared_objects
from kvbaton.operator.sizes import Advice, Question, sizes
from kvbaton.operator.status import Facts, standstill, status
from kvbaton.operator.trial import ProbeRequest, Trial
from kvbaton.protocol.descriptor import Role
from kvbaton.protocol.probe import ProbeResult
from kvbaton.spec.deployment import Spec
from kvbaton.spec.faults import explain

Key = tuple[str, str]  # an object's kind and name

# How long a pod may be absent or unstarted before Events are searched for the cause.
_SILENT_SECONDS = 15


@dataclass(frozen=True)
class Observed:
    objects: Sequence[Object] = ()  # all that bear the resource's label, pods included
    records: Sequence[Object] = ()  # the last pass's ControllerRevisions, in case one has been deleted since
    refusals: Mapping[Key, str] = field(default_factory=dict)  # what could not be applied in the last pass
    warnings: Mapping[str, str] = field(default_factory=dict)  # from Events, by uid
    routed: Collection[str] | None = None  # the pods that every router uses, where they have been asked
    outcome: tuple[str, ProbeResult] | None = None  # a pair, and the probe through it that has just ended
    router_trouble: str = ""
    advice: Advice = field(default_factory=Advice)  # the autoscaler's


@dataclass(frozen=True)
class Plan:
    status: Object
    apply: Sequence[Object] = ()  # in order
    delete: Sequence[Object] = ()  # only once the rest is applied
    probe: tuple[Router, ProbeRequest] | None = None
    routers: Sequence[Router] = ()  # those that take traffic
    unexplained: Collection[str] = ()  # uids whose Events may say why they do not start
    question: Question | None = None  # for the autoscaler
    events: Sequence[Event] = ()  # true once the status is written
    lacks_secret: bool = False
    settled: bool = False  # if not, time alone may change the plan


def key(of: Object) -> Key:
    return of["kind"], of["metadata"]["name"]


def plan(resource: Object, observed: Observed, settings: Settings, now: float) -> Plan:
    owner = Owner.of(resource)
    paused = resource["metadata"].get("annotations", {}).get(PAUSED, "").lower() == "true"
    try:
        spec = Spec.model_validate(resource.get("spec", {}))
    except ValidationError as error:
        return Plan(standstill(resource, "InvalidSpec", f"spec.{explain(error, Spec)}", now), settled=True)
    live = {key(each): each for each in observed.objects if owner.claims(each)}
    if inherited := [each for each in live.values() if owner.outlives(each)]:
        waiting = "the objects of an earlier resource of this name are being deleted"
        return Plan(standstill(resource, "InProgress", waiting, now), delete=[] if paused else inherited)

    def of_kind(kind: str) -> list[Object]:
        return [each for each in live.values() if each["kind"] == kind]

    records = {key(each): each for each in (*observed.records, *of_kind("ControllerRevision"))}
    known = list(map(Revision.read, records.values()))
    groups = observe_groups(of_kind("StatefulSet"), of_kind("Pod"), observed.warnings, now)
    fleets = {role: _fleet(owner, spec, role, known, groups, observed, settings) for role in spec.roles}
    sized = sizes(spec, resource.get("status", {}), fleets, observed.advice, now, paused=paused)
    trial = Trial(spec, sized.fleets) if paused else Trial(spec, sized.fleets).judged(observed.outcome, now)
    steps = {
        role: next_step(fleet, partner=trial.partner(role), routed=observed.routed)
        for role, fleet in trial.fleets.items()
    }
    deployment = router_deployment(owner, spec, settings.images["control"], trial.codec)
    routers = _routers(owner, spec, deployment, live, observed)
    asked = sized.question(trial.fleets, routers.ready)
    facts = Facts(
        trial,
        steps,
        sized.records,
        sized.verdict(observed.advice, asked=asked is not None),
        routers,
        service=live.get(("Service", owner.stem), {}),
        service_refusal=observed.refusals.get(("Service", owner.stem), ""),
        refusal=next(iter(observed.refusals.values()), ""),
        router_trouble=observed.router_trouble,
        routed=observed.routed,
        paused=paused,
    )
    reported = status(owner, resource, facts, now)
    if paused:
        return Plan(reported, settled=True)

    apply = [*shared_objects(owner, spec, settings), *router_rights(owner), deployment]
    revisions = [*known, *(fleet.target for fleet in trial.fleets.values())]
    if any(each.spec.workers(each.role).nodes > 1 for each in revisions):
        apply.append(engines_service(owner))
    for role, fleet in trial.fleets.items():
        apply += _engines(owner, spec, fleet, steps[role], now)
    wanted = set(map(key, apply))
    if "prefill" not in spec.roles and not all(router.current for router in routers.running):
        # A router that still splits needs prefill, though the spec no longer does.
        wanted |= {name for name in live if name[1].startswith(f"{owner.stem}-prefill")}
    request, prober = trial.request(now), routers.prober
    problems = [(g.problem, g.created) for g in groups if not g.leaving] + [(routers.problem, 0)]
    return Plan(
        reported,
        apply,
        delete=[each for each in live.values() if each["kind"] != "Pod" and key(each) not in wanted],
        probe=(prober, request) if prober and request else None,
        routers=routers.ready,
        unexplained={p.subject for p, since in problems if p and p.subject and now > since + _SILENT_SECONDS},
        question=asked,
        events=sized.events,
        lacks_secret=any(p and f'secret "{owner.secret}" not found' in p.message for p, _ in problems),
        settled=all(
            each["status"] == "True" or each["reason"] == "NotSplit" for each in reported["conditions"]
        ),
    )


def _fleet(
    owner: Owner,
    spec: Spec,
    role: Role,
    known: list[Revision],
    groups: list[Group],
    observed: Observed,
    settings: Settings,
) -> Fleet:
    target = revision.target(spec, role, known, settings)
    others = {each.id: each for each in known if each.role == role and each.id != target.id}
    refusals = (why for (_, name), why in observed.refusals.items() if name.startswith(target.name(owner)))
    own = tuple(group for group in groups if group.role == role)
    return Fleet(spec.workers(role), target, others, own, next(refusals, ""))


def _routers(
    owner: Owner, spec: Spec, deployment: Object, live: Mapping[Key, Object], observed: Observed
) -> Routers:
    routers = observe_routers(
        live.get(key(deployment), {}),
        [each for each in live.values() if each["kind"] == "Pod"],
        observed.warnings,
        revision=router_revision(deployment),
        replicas=spec.router.replicas,
    )
    refused = [
        Problem("Refused", why) for (_, name), why in observed.refusals.items() if name == router_name(owner)
    ]
    return replace(routers, problem=worst([*refused, routers.problem]))


def _engines(owner: Owner, spec: Spec, fleet: Fleet, step: Step, now: float) -> list[Object]:
    """A role's revisions, and after them the engines that are to run. All else of the role is deleted."""
    deadline = spec.scheduling.deadline_seconds
    groups = [parking(group, deadline, now) for group in fleet.live if group not in step.stop]
    started: list[Group] = []
    for each in step.start:
        started.append(Group.planned(owner, each, [*fleet.groups, *started], now))
    # A record outlasts its engines by a pass, so no engine that still serves is ever without one.
    needed = {group.revision for group in fleet.live} | {fleet.fallback.id if fleet.fallback else ""}
    revisions = {name: each for name, each in fleet.others.items() if name in needed}
    revisions[fleet.target.id] = fleet.target
    return [each.record(owner) for each in revisions.values()] + [
        each for group in groups + started for each in engine_objects(owner, revisions[group.revision], group)
    ]
