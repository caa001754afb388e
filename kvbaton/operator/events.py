"""The Events that tell a resource's story in `kubectl describe`."""

from dataclasses import dataclass

from kvbaton.operator.conditions import Verdict
from kvbaton.operator.names import Object, Owner, timestamp

_MESSAGE_LENGTH = 1000
# The conditions whose coming true is news. Ready and RolledOut repeat the others' faults, so those are not.
_MILESTONES = ("Ready", "TransferVerified", "RolledOut", "Autoscaling")
_OWN_FAULTS = ("InvalidSpec", "OperatorError", "Refused", "RolledBack", "Waiting")


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False

    def about(self, owner: Owner, now: float) -> Object:
        return {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": f"{owner.stem}.", "namespace": owner.namespace},
            "involvedObject": owner.reference | {"namespace": owner.namespace},
            "source": {"component": "kvbaton"},
            "type": "Warning" if self.warning else "Normal",
            "reason": self.reason,
            "message": self.message[:_MESSAGE_LENGTH],
            "firstTimestamp": timestamp(now),
            "lastTimestamp": timestamp(now),
            "count": 1,
        }


def transitions(before: Object, after: Object) -> list[Event]:
    """One for each new reason among the conditions of a status."""
    known = {(each["type"], each["reason"]) for each in before.get("conditions", ())}
    events = {}
    for each in after["conditions"]:
        kind, verdict = each["type"], Verdict(each["status"], each["reason"], each["message"])
        fault = (
            verdict.alarming and kind != "Ready" and (kind != "RolledOut" or verdict.reason in _OWN_FAULTS)
        )
        news = (verdict.status == "True" and kind in _MILESTONES) or verdict.reason == "Paused"
        if (fault or news) and (kind, verdict.reason) not in known:
            events[verdict.reason] = Event(verdict.reason, verdict.message, warning=fault)
    return list(events.values())
