"""The router's Deployment, and the rights that it needs to find its workers."""

from kvbaton.operator import containers
from kvbaton.operator.containers import http_probe
from kvbaton.operator.names import Object, Owner, digest
from kvbaton.operator.overlay import overlay
from kvbaton.protocol.cluster import (
    HEALTH_PATH,
    POD_IP,
    READY_PATH,
    REVISION,
    ROUTER_CONTROL_PORT,
    ROUTER_PORT,
)
from kvbaton.protocol.transfer import CodecSetting
from kvbaton.spec.deployment import Spec

ROUTER = "router"

_RBAC = "rbac.authorization.k8s.io"
_USER = 65532
_KEYS_VOLUME, _KEYS_FOLDER, _KEYS_FILE = "api-keys", "/etc/kvbaton", "api-keys"


def router_name(owner: Owner) -> str:
    return f"{owner.stem}-{ROUTER}"


def router_rights(owner: Owner) -> list[Object]:
    name = router_name(owner)
    metadata = owner.metadata(name, owner.selector(ROUTER))
    rules = [
        {"apiGroups": [group], "resources": [resource], "verbs": ["list", "watch"]}
        for group, resource in (("", "pods"), ("apps", "controllerrevisions"))
    ]
    return [
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata},
        {"apiVersion": f"{_RBAC}/v1", "kind": "Role", "metadata": metadata, "rules": rules},
        {
            "apiVersion": f"{_RBAC}/v1",
            "kind": "RoleBinding",
            "metadata": metadata,
            "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": owner.namespace}],
        },
    ]


def router_deployment(owner: Owner, spec: Spec, image: str, codec: CodecSetting) -> Object:
    """Its pods carry a revision too, which tells those that match the spec from those being replaced."""
    template = _pod(owner, spec, image, codec)
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": owner.metadata(router_name(owner), owner.selector(ROUTER)),
        "spec": {
            "replicas": spec.router.replicas,
            "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "25%", "maxUnavailable": 0}},
            "revisionHistoryLimit": 0,
            "selector": {"matchLabels": owner.selector(ROUTER)},
            "template": overlay(template, {"metadata": {"labels": {REVISION: digest(template)}}}),
        },
    }


def router_revision(deployment: Object) -> str:
    return str(deployment["spec"]["template"]["metadata"]["labels"][REVISION])


def _pod(owner: Owner, spec: Spec, image: str, codec: CodecSetting) -> Object:
    env = containers.own_env(owner)
    # Where Ascend's runtime is the node's default, it would otherwise look for NPUs to mount.
    env.append({"name": "ASCEND_VISIBLE_DEVICES", "value": "void"})
    env += [{"name": name, "value": containers.literal(value)} for name, value in spec.router_env.items()]
    container: Object = {
        "name": ROUTER,
        "image": image,
        "args": [
            *(ROUTER, "--discover", owner.stem, "--namespace", owner.namespace),
            *("--codec", codec, "--split", spec.router.split, "--max-queue", str(spec.router.max_queue)),
            *("--host", f"$({POD_IP})", "--port", str(ROUTER_PORT)),
            *("--control-port", str(ROUTER_CONTROL_PORT), "--drain-seconds", str(spec.drain_seconds)),
        ],
        "env": env,
        "ports": [
            {"name": "http", "containerPort": ROUTER_PORT},
            {"name": "control", "containerPort": ROUTER_CONTROL_PORT},
        ],
        "resources": containers.amounts(spec.router.resources, {"cpu": "100m", "memory": "256Mi"}, {}),
        "startupProbe": http_probe(HEALTH_PATH, period=1, failures=300),
        "readinessProbe": http_probe(READY_PATH, period=2, failures=3),
        "livenessProbe": http_probe(HEALTH_PATH, period=10, failures=6),
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    pod: Object = {
        "serviceAccountName": router_name(owner),
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    if secret := spec.api_key_secret:
        # The kubelet updates a mounted folder when its Secret changes, but never a variable or a subPath.
        source = {"secretName": secret.name, "items": [{"key": secret.key, "path": _KEYS_FILE}]}
        pod["volumes"] = [{"name": _KEYS_VOLUME, "secret": source}]
        container["volumeMounts"] = [{"name": _KEYS_VOLUME, "mountPath": _KEYS_FOLDER, "readOnly": True}]
        container["args"] += ["--api-key-file", f"{_KEYS_FOLDER}/{_KEYS_FILE}"]
    metadata = {"labels": owner.labels(ROUTER)}
    return containers.pod_template(spec, container, pod, metadata, [spec.router.pod_template])
