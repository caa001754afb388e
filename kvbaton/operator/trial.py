"""The verdict on new revisions: when to probe, when they are admitted, and when they must give way."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from kvbaton.operator.names import digest
from kvbaton.operator.revision import Failure, Pass, Probe, Revision
from kvbaton.operator.rollout import Fleet, Partner
from kvbaton.protocol.descriptor import Role
from kvbaton.protocol.probe import ProbeResult
from kvbaton.protocol.transfer import Codec, CodecSetting
from kvbaton.spec.deployment import Spec

# What a revision that has displaced engines is allowed before they come back.
MAX_RESTARTS = 2
MAX_FAILED_PROBES = 3
REFUSED_SECONDS = 30

_NOTE_SECONDS = 5  # between writes of a time that keeps moving
_FIRST_RETRY_SECONDS = 5
_LAST_RETRY_SECONDS = 600


@dataclass(frozen=True)
class ProbeRequest:
    pair: str
    prefill: str  # pods
    decode: str
    codecs: tuple[Codec, ...]  # to be tried in turn, until one fails


@dataclass(frozen=True)
class Trial:
    """The roles' targets are judged together, since a hand-over takes both."""

    spec: Spec
    fleets: Mapping[Role, Fleet]  # of the roles that have engines

    @property
    def pair(self) -> str:
        return "-".join([*(fleet.target.id for fleet in self.fleets.values()), self.spec.kv_transfer.codec])

    @property
    def probe(self) -> Probe | None:
        """The last one through the targets as they now are."""
        last = self.fleets["decode"].target.notes.probe
        return last if last and last.pair == self.pair else None

    @property
    def verified(self) -> bool:
        passed = self.probe is not None and self.probe.result.verdict == "pass"
        admitted = all(fleet.target.admitted for fleet in self.fleets.values())
        return admitted and (passed or "prefill" not in self.fleets)

    @property
    def failure(self) -> Failure | None:
        found = (fleet.target.notes.failure for fleet in self.fleets.values())
        return next((failure for failure in found if failure and failure.attempt == self._attempt), None)

    @property
    def codec(self) -> CodecSetting:
        """The one for routers to use. Like a revision, a new one carries no traffic until it has passed."""
        decode = self.fleets["decode"]
        last = max(
            [decode.target, *decode.others.values()], key=lambda revision: revision.recency
        ).notes.passed
        return last.codec if last else self.spec.kv_transfer.codec

    def partner(self, role: Role) -> Partner:
        others = [fleet for other, fleet in self.fleets.items() if other != role]
        if not self.verified or not all(map(_has_ready, others)):
            return "unverified"
        return "replacing" if any(len(fleet.old) > 1 for fleet in others) else "replaced"

    def request(self, now: float) -> ProbeRequest | None:
        if self.verified or self.failure or "prefill" not in self.fleets:
            return None
        failures = self.probe.failures if self.probe else 0
        wait = min(_FIRST_RETRY_SECONDS * 2 ** min(failures - 1, 10), _LAST_RETRY_SECONDS)
        if self.probe and failures and now < self.probe.time + wait:
            return None
        prefill, decode = ([g.leader for g in fleet.new if g.ready] for fleet in self.fleets.values())
        if not prefill or not decode:
            return None
        # In turn, so that one bad node does not condemn a revision.
        pods = prefill[failures % len(prefill)], decode[failures % len(decode)]
        return ProbeRequest(self.pair, *pods, self.spec.kv_transfer.codecs)

    def judged(self, outcome: tuple[str, ProbeResult] | None, now: float) -> "Trial":
        """With the targets' notes brought up to date. `outcome` is a pair and a probe that has just ended."""
        trial = self
        if outcome and outcome[0] == self.pair:
            trial = self._probed(outcome[1], now)
        elif "prefill" not in self.fleets and _has_ready(self.fleets["decode"]):
            trial = self._admitted()  # with no hand-over, there is nothing to verify
        return trial._placed(now)

    def _probed(self, result: ProbeResult, now: float) -> "Trial":
        failures = 0 if result.verdict == "pass" else 1 + (self.probe.failures if self.probe else 0)
        decode = self.fleets["decode"].target.noting(probe=Probe(self.pair, now, result, failures))
        trial = self._with({"decode": decode})
        return trial if failures else trial._admitted(passed=Pass(now, self.spec.kv_transfer.codec))

    def _admitted(self, **notes: Pass) -> "Trial":
        return self._with(
            {
                role: replace(fleet.target.noting(**notes), admitted=True)
                for role, fleet in self.fleets.items()
            }
        )

    def _placed(self, now: float) -> "Trial":
        fleets, failure = self.fleets.values(), self.failure
        since = max((fleet.target.notes.displacing for fleet in fleets if fleet.needs_to_displace), default=0)
        if since and any(fleet.draining for fleet in fleets) and now > since + _NOTE_SECONDS:
            since = now  # no deadline runs until the room has been made
        if since and not failure and (cause := self._fault(since, now)):
            failure = Failure(self._attempt, cause)
        # Stopping engines is of no use while the other role has none to verify their successors with.
        if not since and all(fleet.needs_to_displace or _has_ready(fleet) for fleet in fleets):
            since = now
        return self._with(
            {
                role: fleet.target.noting(
                    displacing=since if fleet.needs_to_displace and not failure else 0,
                    failure=failure if fleet.fallback else None,
                )
                for role, fleet in self.fleets.items()
            }
        )

    def _fault(self, since: float, now: float) -> str | None:
        if self.probe and self.probe.failures >= MAX_FAILED_PROBES and self.probe.time > since:
            return f"the probe failed: {self.probe.result.reason}"
        deadline = self.spec.scheduling.deadline_seconds
        patience = deadline + self.spec.startup_seconds
        for fleet in self.fleets.values():
            if fleet.target.admitted:
                continue
            if fleet.refusal and not fleet.new and now > since + REFUSED_SECONDS:
                return fleet.refusal
            for group in fleet.new:
                problem, age = group.problem, now - max(group.created, since)
                if problem and (group.restarts >= MAX_RESTARTS or (problem.blocks and age > deadline)):
                    return problem.message
                if problem and age > patience:
                    return f"{group.name} was not ready within {patience} s"
        return None

    @property
    def _attempt(self) -> str:
        limits = [
            (f.workers.strategy, f.workers.max_surge, f.workers.max_unavailable) for f in self.fleets.values()
        ]
        return f"{self.pair}-{digest([limits, self.spec.scheduling.deadline_seconds])}"

    def _with(self, targets: Mapping[Role, Revision]) -> "Trial":
        fleets = {role: replace(f, target=targets.get(role, f.target)) for role, f in self.fleets.items()}
        return Trial(self.spec, fleets)


def _has_ready(fleet: Fleet) -> bool:
    return any(group.ready for group in fleet.new)
