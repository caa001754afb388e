"""The status of a resource: whether it serves, and the first cause if it does not."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from kvbaton.operator.conditions import PAUSE, Verdict
from kvbaton.operator.names import Object, Owner, timestamp
from kvbaton.operator.problems import Problem, worst
from kvbaton.operator.revision import Probe
from kvbaton.operator.rollout import Fleet, Step
from kvbaton.operator.routers import Routers
from kvbaton.operator.trial import Trial
from kvbaton.protocol.addresses import http_url
from kvbaton.protocol.cluster import POD_INDEX, ROUTER_PORT
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.status import Condition, RoleStatus, Scaling, Status, TransferStatus

_MESSAGE_LENGTH = 2000


@dataclass(frozen=True)
class Facts:
    trial: Trial
    steps: Mapping[Role, Step]
    scaling: Mapping[Role, Scaling]
    autoscaling: Verdict | None
    routers: Routers
    service: Object  # the live one, or empty
    service_refusal: str
    refusal: str  # of any object
    router_trouble: str  # why a router could not be asked
    routed: Collection[str] | None  # the pods that every router uses, where they have been asked
    paused: bool


def verdicts(facts: Facts) -> dict[str, Verdict]:
    trial = facts.trial
    unsplit = Verdict("True", "NotSplit", "router.split is never, so there are no prefill engines")
    parts = {
        "PrefillReady": _role(trial, "prefill") if "prefill" in trial.fleets else unsplit,
        "DecodeReady": _role(trial, "decode"),
        "RouterReady": _unless(facts.routers.problem, f"{len(facts.routers.ready)} ready"),
        "TransferVerified": _transfer(facts),
    }
    scaling = {"Autoscaling": facts.autoscaling} if facts.autoscaling else {}
    return {"Ready": _ready(facts, parts), **parts, "RolledOut": _rolled_out(facts, parts), **scaling}


def status(owner: Owner, resource: Object, facts: Facts, now: float) -> Object:
    fleets, last = facts.trial.fleets, facts.trial.fleets["decode"].target.notes.probe
    # A new revision of decode has had no probe yet, and the last one still describes what serves.
    transfer = _measured(last) if last else resource.get("status", {}).get("transfer")
    return Status.model_validate(
        {
            "observedGeneration": resource["metadata"].get("generation", 0),
            "url": _url(owner, facts.service),
            "conditions": _conditions(resource, verdicts(facts), now),
            **{role: _counts(owner, fleet, facts.scaling.get(role)) for role, fleet in fleets.items()},
            "transfer": transfer if "prefill" in fleets else None,
        }
    ).model_dump(mode="json", exclude_none=True)


def standstill(resource: Object, reason: str, message: str, now: float) -> Object:
    """The status of a resource on which nothing can be done. What already runs is left as it is."""
    before = resource.get("status", {})
    stopped = {"Ready": Verdict("Unknown" if before.get("url") else "False", reason, message)}
    stopped["RolledOut"] = Verdict("False", reason, message)
    conditions = [each.model_dump(mode="json") for each in _conditions(resource, stopped, now)]
    return {
        **before,
        "observedGeneration": resource["metadata"].get("generation", 0),
        "conditions": conditions,
    }


def _conditions(resource: Object, found: Mapping[str, Verdict], now: float) -> list[Condition]:
    before = resource.get("status", {}).get("conditions", ())
    since = {(each["type"], each["status"]): each["lastTransitionTime"] for each in before}
    return [
        Condition.model_validate(
            {
                "type": kind,
                "status": verdict.status,
                "reason": verdict.reason,
                "message": verdict.message[:_MESSAGE_LENGTH],
                "observedGeneration": resource["metadata"].get("generation", 0),
                "lastTransitionTime": since.get((kind, verdict.status), timestamp(now)),
            }
        )
        for kind, verdict in found.items()
    ]


def _unless(problem: Problem | None, message: str) -> Verdict:
    return Verdict("False", problem.reason, problem.message) if problem else Verdict("True", "Ready", message)


def _role(trial: Trial, role: Role) -> Verdict:
    """Of the engines that the spec asks for, whatever older ones still serve."""
    fleet = trial.fleets[role]
    if failure := fleet.target.notes.failure:
        return Verdict("False", "RolledBack", failure.cause)
    ready, replicas = sum(group.ready for group in fleet.new), fleet.workers.replicas
    count = f"{min(ready, replicas)} of {replicas} engines of revision {fleet.target.id} are ready"
    if ready >= replicas:
        return Verdict("True", "Ready", count)
    refused = Problem("Refused", fleet.refusal) if fleet.refusal else None
    problem = worst([refused, *(group.problem for group in fleet.new)])
    return (
        Verdict("False", problem.reason, problem.message)
        if problem
        else Verdict("False", "InProgress", count)
    )


def _transfer(facts: Facts) -> Verdict:
    trial, probe = facts.trial, facts.trial.probe
    if "prefill" not in trial.fleets:
        return Verdict("Unknown", "NotSplit", "router.split is never, so nothing is handed over")
    if probe and trial.verified:
        result = probe.result
        codecs = " and ".join([*trial.spec.kv_transfer.codecs[:-1], result.codec])
        passed = f"{result.prefill} to {result.decode}, as {codecs} over {result.transport}"
        return Verdict("True", "ProbePassed", passed)
    if probe and probe.failures:
        result = probe.result
        how = f", as {result.codec}" if len(trial.spec.kv_transfer.codecs) > 1 else ""
        return Verdict("False", "ProbeFailed", f"{result.prefill} to {result.decode}{how}: {result.reason}")
    for role, fleet in trial.fleets.items():
        if not any(group.ready for group in fleet.new):
            return Verdict("Unknown", "WaitingForEngines", f"no {role} engine that matches the spec is ready")
    if facts.router_trouble:
        return Verdict("False", "RouterUnreachable", facts.router_trouble)
    return Verdict("Unknown", "Probing", "a hand-over is being tried through the router")


def _ready(facts: Facts, parts: Mapping[str, Verdict]) -> Verdict:
    """Whether requests are served now, by any revision."""
    if facts.service_refusal:
        return Verdict("False", "Refused", facts.service_refusal)
    fleets = facts.trial.fleets
    absent = [f"{role.title()}Ready" for role, fleet in fleets.items() if not fleet.serving]
    absent += [] if facts.routers.ready else ["RouterReady"]
    if not absent:
        counts = " and ".join(f"{len(fleet.serving)} {role}" for role, fleet in fleets.items())
        return Verdict("True", "Serving", f"{counts} engines take traffic")
    return _first_cause([parts[kind] for kind in (*absent, "TransferVerified")])


def _rolled_out(facts: Facts, parts: Mapping[str, Verdict]) -> Verdict:
    """Whether all that runs is what the spec asks for."""
    trial = facts.trial
    if facts.paused:
        return PAUSE
    if trial.failure:
        cure = "change the spec, or revert it and apply it again"
        return Verdict("False", "RolledBack", f"{trial.failure.cause}. The old revision is back: {cure}")
    if facts.refusal:
        return Verdict("False", "Refused", facts.refusal)
    unmet = [
        verdict for verdict in parts.values() if verdict.status != "True" and verdict.reason != "NotSplit"
    ]
    # A fault outranks the wait that it causes, unless the fault is the lack of room that the wait explains.
    faults = [verdict for verdict in unmet if verdict.alarming and verdict.reason != "Unschedulable"]
    if not faults and (waits := [step.waiting for step in facts.steps.values() if step.waiting]):
        return Verdict("False", "Waiting", "; ".join(waits))
    if unmet:
        return _first_cause(faults or unmet)
    if facts.router_trouble:
        return Verdict("False", "RouterUnreachable", facts.router_trouble)
    for fleet in trial.fleets.values():
        unused = [] if facts.routed is None else [g.leader for g in fleet.new if g.leader not in facts.routed]
        if unused and fleet.old:
            wait = "so the old engines keep serving; a router's /fleet and its log say why"
            return Verdict("False", "InProgress", f"not every router uses {unused[0]} yet, {wait}")
        if left := [
            g.name for g in fleet.groups if not g.lost and g not in fleet.new[: fleet.workers.replicas]
        ]:
            return Verdict("False", "InProgress", f"still to drain: {', '.join(left)}")
    return Verdict("True", "Complete", "every pod matches the spec")


def _first_cause(found: list[Verdict]) -> Verdict:
    unmet = sorted((each for each in found if each.status != "True"), key=lambda each: not each.alarming)
    if not unmet:
        return Verdict("False", "InProgress", "the engines are being put into service")
    return Verdict("False", unmet[0].reason, unmet[0].message)


def _counts(owner: Owner, fleet: Fleet, scaling: Scaling | None) -> RoleStatus:
    leaders = owner.selector(fleet.target.role) | {POD_INDEX: "0"}
    return RoleStatus.model_validate(
        {
            "replicas": len(fleet.live),
            "readyReplicas": len(fleet.serving),
            "updatedReplicas": sum(group.revision == fleet.target.id for group in fleet.serving),
            "summary": f"{len(fleet.serving)}/{fleet.workers.replicas}",
            "revision": fleet.target.id,
            "selector": ",".join(f"{name}={value}" for name, value in leaders.items()),
            "scaling": scaling,
        }
    )


def _measured(probe: Probe) -> TransferStatus:
    result = probe.result
    return TransferStatus.model_validate(
        {
            "prefill": result.prefill,
            "decode": result.decode,
            "time": timestamp(probe.time),
            "verdict": result.verdict,
            "transport": result.transport,
            "codec": result.codec,
            "bytesPerSecond": result.bytes_per_second and round(result.bytes_per_second),
            "wireBytes": result.wire_bytes,
            "rawBytes": result.raw_bytes,
            "codecError": result.codec_error and float(f"{result.codec_error:.3g}"),
            "logprobGap": result.logprob_gap and float(f"{result.logprob_gap:.3g}"),
        }
    )


def _url(owner: Owner, service: Object) -> str:
    host = f"{owner.stem}.{owner.namespace}.svc"
    for ingress in service.get("status", {}).get("loadBalancer", {}).get("ingress", ())[:1]:
        host = ingress.get("hostname") or ingress.get("ip") or host
    return f"{http_url(host, ROUTER_PORT)}/v1"
