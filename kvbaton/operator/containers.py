"""What the engines' and the router's pods have in common."""

from collections.abc import Iterable

from kvbaton.operator.names import Object, Owner
from kvbaton.operator.overlay import overlay
from kvbaton.protocol.cluster import POD_IP, SETTLE_SECONDS
from kvbaton.protocol.routes import SECRET_VARIABLE
from kvbaton.spec.deployment import Spec
from kvbaton.spec.pods import Resources

SECRET_KEY = "secret"

# After a drain that took all its time, for the processes to end.
_EXIT_SECONDS = 30


def literal(text: str) -> str:
    """The kubelet expands `$(NAME)` in arguments and variables, and reads `$$` as one `$`."""
    return text.replace("$", "$$")


def from_field(name: str, path: str) -> Object:
    return {"name": name, "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": path}}}


def from_secret(name: str, secret: str, key: str) -> Object:
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}


def own_env(owner: Owner) -> list[Object]:
    return [from_field(POD_IP, "status.podIP"), from_secret(SECRET_VARIABLE, owner.secret, SECRET_KEY)]


def http_probe(path: str, *, period: int, failures: int) -> Object:
    # A busy node answers late, and that must not take a pod out of service.
    timing = {"periodSeconds": period, "failureThreshold": failures, "timeoutSeconds": 5}
    return {"httpGet": {"path": path, "port": "control"}, **timing}


def amounts(theirs: Resources, requests: dict[str, str], limits: dict[str, str]) -> Object:
    """Our `requests` stand only where the user is silent, since they might exceed the user's limit."""
    requests = {name: amount for name, amount in requests.items() if name not in theirs.limits}
    both = {"requests": requests | theirs.requests, "limits": limits | theirs.limits}
    return {name: value for name, value in both.items() if value}


def pod_template(
    spec: Spec, container: Object, pod: Object, metadata: Object, overlays: Iterable[Object]
) -> Object:
    """`metadata` is laid on last, since selectors and discovery depend on it."""
    pull_secrets = [{"name": secret.name} for secret in spec.image_pull_secrets]
    common = {"imagePullPolicy": "IfNotPresent", "terminationMessagePolicy": "FallbackToLogsOnError"}
    template: Object = {
        "spec": {
            "containers": [container | common],
            # A Service named vllm would otherwise set VLLM_PORT.
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": SETTLE_SECONDS + spec.drain_seconds + _EXIT_SECONDS,
            **({"imagePullSecrets": pull_secrets} if pull_secrets else {}),
            **pod,
        }
    }
    for theirs in (*overlays, {"metadata": metadata}):
        template = overlay(template, theirs)
    return template
