"""The objects of one engine: a StatefulSet, which gives its pods their ranks and names, and a PodGroup."""

from kvbaton.operator.engine_pod import engine_pod
from kvbaton.operator.groups import PARKED, Group
from kvbaton.operator.names import Object, Owner, digest, timestamp
from kvbaton.operator.revision import Revision
from kvbaton.protocol.cluster import ENGINE, ENGINE_PORTS, REVISION

POD_PORTS = {"prefill": 8100, "decode": 8200}

# Below the ports of Mooncake, of HCCL and of NodePort Services, and above the kubelet's.
_HOST_PORTS = range(11000, 15000, ENGINE_PORTS)


def engine_port(owner: Owner, revision: Revision, slot: int) -> int:
    """On a node's network, the engines of both roles and of successive revisions each get their own."""
    if not revision.data.get("network", {}).get("host"):
        return POD_PORTS[revision.role]
    lane = 2 * (revision.number % 5) + (revision.role == "decode")
    start = int(digest([owner.namespace, owner.name]), 16) + lane * len(_HOST_PORTS) // 10
    return _HOST_PORTS[(start + slot) % len(_HOST_PORTS)]


def engine_objects(owner: Owner, revision: Revision, group: Group) -> list[Object]:
    spec, role = revision.spec, revision.role
    nodes = spec.workers(role).nodes
    labels = owner.labels(role) | {REVISION: revision.id, ENGINE: group.name}
    port = engine_port(owner, revision, group.slot)
    parked = {"annotations": {PARKED: timestamp(group.parked)}} if group.parked else {}
    stateful_set = {
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": owner.metadata(group.name, labels) | parked,
        "spec": {
            "replicas": 0 if group.parked else nodes,
            "serviceName": owner.engines_service,
            "podManagementPolicy": "Parallel",
            # Pods are replaced only by a rollout, even when a newer operator writes the template otherwise.
            "updateStrategy": {"type": "OnDelete"},
            "revisionHistoryLimit": 0,
            "selector": {"matchLabels": {ENGINE: group.name}},
            "template": engine_pod(
                owner, spec, role, group=group.name, port=port, metadata={"labels": labels}
            ),
        },
    }
    if spec.scheduling.gang == "none":
        return [stateful_set]
    metadata = owner.metadata(group.name, labels)
    if group.uid:  # so that it goes when the engine does
        parent = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": group.name, "uid": group.uid}
        metadata["ownerReferences"] = [parent]
    queue = {"queue": spec.scheduling.queue} if spec.scheduling.queue else {}
    gang = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup", "metadata": metadata}
    return [gang | {"spec": {"minMember": nodes, **queue}}, stateful_set]
