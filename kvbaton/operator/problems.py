"""Why a pod is not ready, from what Kubernetes says of it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from kvbaton.operator.names import Object, seconds
from kvbaton.protocol.logs import error_in

# The most telling first: in an engine of several pods, the others only wait for the one that has it.
Reason = Literal[
    "Refused",
    "Unschedulable",
    "HalfPlaced",
    "ImagePullFailed",
    "CannotStart",
    "Crashed",
    "Restarting",
    "Starting",
    "Loading",
]
_ORDER = get_args(Reason)

_PULL_FAULTS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_START_FAULTS = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")


@dataclass(frozen=True)
class Problem:
    reason: Reason
    message: str
    # The uid of an object whose Events may say more. A failed mount or a refused pod shows nowhere else.
    subject: str = ""

    @property
    def blocks(self) -> bool:
        """Whether the engine's program never got to run."""
        return _ORDER.index(self.reason) < _ORDER.index("Crashed")


def worst(problems: Iterable[Problem | None]) -> Problem | None:
    return min(filter(None, problems), key=lambda problem: _ORDER.index(problem.reason), default=None)


def condition(of: Object, kind: str) -> Object:
    return next((each for each in of.get("status", {}).get("conditions") or () if each["type"] == kind), {})


def containers(pod: Object) -> list[Object]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def pod_problem(pod: Object, warnings: Mapping[str, str]) -> Problem | None:
    """None for a pod that is ready and is not stopping. `warnings` are Events' messages, by uid."""
    name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
    if "deletionTimestamp" in pod["metadata"]:
        return Problem("Restarting", f"pod {name} is stopping")
    if condition(pod, "Ready").get("status") == "True":
        return None
    if (placed := condition(pod, "PodScheduled")).get("status") == "False":
        return Problem("Unschedulable", f"pod {name} cannot be placed: {placed.get('message', 'no room')}")
    if pod.get("status", {}).get("phase") == "Failed":
        return Problem("CannotStart", f"pod {name} failed: {pod['status'].get('message', 'no cause given')}")
    if found := worst(_container_problem(name, each) for each in containers(pod) if not each.get("ready")):
        return found
    if uid in warnings:
        return Problem("CannotStart", f"pod {name} cannot start: {warnings[uid]}", uid)
    return Problem("Starting", f"pod {name} is starting", uid)


def _container_problem(pod: str, container: Object) -> Problem | None:
    state = container.get("state", {})
    waiting = state.get("waiting", {})
    if waiting.get("reason") in _PULL_FAULTS:
        return Problem("ImagePullFailed", f"pod {pod} cannot get its image: {waiting.get('message', '')}")
    if waiting.get("reason") in _START_FAULTS:
        return Problem("CannotStart", f"pod {pod} cannot start: {waiting.get('message', '')}")
    # The last end is kept while the container runs again, so a crash loop's cause does not come and go.
    if ended := state.get("terminated") or container.get("lastState", {}).get("terminated"):
        return _ending(pod, ended)
    return Problem("Loading", f"pod {pod} is running, and is not ready") if "running" in state else None


def _ending(pod: str, ended: Object) -> Problem:
    lines = [line.strip() for line in ended.get("message", "").splitlines() if line.strip()]
    ours = [*filter(None, map(error_in, lines))]
    if ended.get("reason") == "OOMKilled":
        return Problem("Crashed", f"pod {pod} ran out of memory: raise its memory limit")
    if ours:
        return Problem("Crashed", f"pod {pod}: {ours[-1]}")
    if ended["exitCode"]:
        last = f": {lines[-1]}" if lines else ""
        return Problem("Crashed", f"pod {pod} exited with code {ended['exitCode']}{last}")
    ran = seconds(ended["finishedAt"]) - seconds(ended["startedAt"])
    hint = "if it was still loading, raise startupSeconds"
    return Problem("Restarting", f"pod {pod} was stopped after {ran:.0f} s and starts again; {hint}")
