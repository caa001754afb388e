"""What a resource has whatever its revisions: Services, disruption budgets, a NetworkPolicy and a Secret."""

from kvbaton.operator.containers import SECRET_KEY
from kvbaton.operator.engine_objects import POD_PORTS
from kvbaton.operator.names import Object, Owner
from kvbaton.operator.router_objects import ROUTER
from kvbaton.operator.settings import Settings
from kvbaton.protocol.cluster import ROUTER_CONTROL_PORT, ROUTER_PORT
from kvbaton.spec.deployment import Spec

_OPERATOR_LABELS = {"app.kubernetes.io/name": "kvbaton", "app.kubernetes.io/component": "operator"}


def shared_objects(owner: Owner, spec: Spec, settings: Settings) -> list[Object]:
    front = {
        "type": spec.router.service_type,
        "selector": owner.selector(ROUTER),
        "ports": [{"name": "http", "port": ROUTER_PORT, "targetPort": "http", "appProtocol": "http"}],
    }
    return [
        _network_policy(owner, settings),
        {"apiVersion": "v1", "kind": "Service", "metadata": owner.metadata(owner.stem), "spec": front},
        *(_budget(owner, role) for role in (*spec.roles, ROUTER)),
    ]


def engines_service(owner: Owner) -> Object:
    """Gives each engine's leader a name, which its other pods need before any of them is ready."""
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": owner.selector()}
    metadata = owner.metadata(owner.engines_service)
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}


def secret(owner: Owner, value: str) -> Object:
    """Signs the control messages. It is only ever created, so the operator needs to read no Secret."""
    metadata = owner.metadata(owner.secret)
    body = {"immutable": True, "stringData": {SECRET_KEY: value}}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, **body}


def _budget(owner: Owner, role: str) -> Object:
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": owner.metadata(f"{owner.stem}-{role}", owner.selector(role)),
        "spec": {
            "selector": {"matchLabels": owner.selector(role)},
            "maxUnavailable": 1,
            # Once one pod of an engine has gone, the others serve nothing and must not block a node's drain.
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        },
    }


def _network_policy(owner: Owner, settings: Settings) -> Object:
    """Mooncake and vLLM listen without authentication, so only the front door is open to all."""
    ours = {"matchLabels": owner.selector()}
    # By number, since some network plugins do not resolve a named port. No engine listens on these.
    ingress: list[Object] = [
        {"from": [{"podSelector": ours}]},
        {"ports": [{"protocol": "TCP", "port": ROUTER_PORT}]},
    ]
    if settings.home:
        operator = _peer(settings.home, _OPERATOR_LABELS)
        ingress.append({"from": [operator], "ports": [{"protocol": "TCP", "port": ROUTER_CONTROL_PORT}]})
    if settings.scrapers:
        peers = [_peer(namespace, {"app.kubernetes.io/name": name}) for namespace, name in settings.scrapers]
        ports = [{"protocol": "TCP", "port": port} for port in POD_PORTS.values()]
        ingress.append({"from": peers, "ports": ports})
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": owner.metadata(owner.stem),
        "spec": {"podSelector": ours, "policyTypes": ["Ingress"], "ingress": ingress},
    }


def _peer(namespace: str, labels: dict[str, str]) -> Object:
    return {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "podSelector": {"matchLabels": labels},
    }
