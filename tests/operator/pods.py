"""Pods' statuses, with the fields that the operator reads, as Kubernetes 1.34 writes them."""

CAUSE = "decode stopped: ValueError: the cache does not fit"


def _status(since, ready, container, changed=None):
    conditions = [
        {"type": "PodScheduled", "status": "True", "lastTransitionTime": since},
        {"type": "Ready", "status": str(ready), "lastTransitionTime": changed or since},
    ]
    return {
        "podIP": "192.0.2.1",
        "conditions": conditions,
        "containerStatuses": [{"ready": ready, **container}],
    }


def unschedulable(since):
    message = "0/1 nodes are available: 1 Insufficient nvidia.com/gpu."
    placed = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
    return {"phase": "Pending", "conditions": [placed | {"lastTransitionTime": since}]}


def running(since, ready, changed=None):
    return _status(since, ready, {"state": {"running": {"startedAt": since}}, "restartCount": 0}, changed)


def waiting(since, reason, message=""):
    return _status(since, False, {"state": {"waiting": {"reason": reason, "message": message}}})


def crashing(since, restarts=1, **ending):
    log = f"Traceback (most recent call last):\n  ...\nkvbaton: error: {CAUSE}\n"
    ended = {"exitCode": 1, "reason": "Error", "message": log, "startedAt": since, "finishedAt": since}
    state = {
        "state": {"waiting": {"reason": "CrashLoopBackOff"}},
        "lastState": {"terminated": ended | ending},
    }
    return _status(since, False, state | {"restartCount": restarts})


def is_ready(pod):
    conditions = {each["type"]: each["status"] for each in pod["status"]["conditions"]}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]
