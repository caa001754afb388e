"""From pods and revisions, as the API server writes them, to the fleet's members."""

import msgspec
import pytest

from kvbaton.protocol.cluster import ADMITTED, DEPLOYMENT, POD_INDEX, REVISION, ROLE
from kvbaton.router.workers import roster
from kvbaton.router.workers.roster import Listing

LABELS = {DEPLOYMENT: "chat", ROLE: "decode", REVISION: "r1"}
PORTS = [{"name": "control", "containerPort": 8201}, {"name": "engine", "containerPort": 8200}]


def pod(name="d-0", labels=(), ports=PORTS, ready="True", metadata=(), **status):
    labels = {**LABELS, POD_INDEX: "0", **dict(labels)}
    conditions = [{"type": "ContainersReady", "status": "True"}, {"type": "Ready", "status": ready}]
    document = {
        "metadata": {"name": name, "uid": "u1", "labels": labels, **dict(metadata)},
        "spec": {"containers": [{"name": "sidecar"}, {"name": "engine", "ports": ports}]},
        "status": {"phase": "Running", "podIP": "192.0.2.1", "conditions": conditions, **status},
    }
    return msgspec.convert(document, roster.Pod)


def revision(labels):
    return msgspec.convert({"metadata": {"labels": LABELS | labels}}, roster.Object)


def listed(*pods, revisions=({ADMITTED: "true"},)):
    return roster.of_pods("chat", pods, map(revision, revisions))


def test_a_ready_pod_of_an_admitted_revision_takes_traffic():
    assert listed(pod()) == [Listing("d-0", "decode", "http://192.0.2.1:8200", "u1", "r1", hold=None)]


def test_an_ipv6_address_gets_its_brackets():
    assert listed(pod(podIP="2001:db8::1"))[0].url == "http://[2001:db8::1]:8200"


def test_the_order_is_by_role_and_then_by_name():
    pods = pod("b"), pod("z", {ROLE: "prefill"}), pod("a")
    assert [listing.id for listing in listed(*pods)] == ["z", "a", "b"]


@pytest.mark.parametrize(
    "stranger",
    [
        pod(labels={DEPLOYMENT: "other"}),
        pod(labels={ROLE: "router"}),
        pod(labels={POD_INDEX: "1"}),
        pod(podIP=""),
        pod(ports=PORTS[:1]),
        pod(phase="Failed"),
        pod(phase="Succeeded"),
        msgspec.convert({"metadata": {"name": "bare"}}, roster.Pod),
    ],
)
def test_a_pod_that_serves_no_api_of_this_deployment_is_left_out(stranger):
    assert listed(stranger) == []


@pytest.mark.parametrize(
    "labels",
    [
        {},  # as a StatefulSet makes them
        {ADMITTED: "false"},
        {ADMITTED: "true", REVISION: "r2"},
        {ADMITTED: "true", ROLE: "prefill"},
        {ADMITTED: "true", DEPLOYMENT: "other"},
    ],
)
def test_only_its_own_revision_admits_a_pod(labels):
    assert listed(pod(), revisions=[labels])[0].hold == "unverified"
    assert listed(pod(), revisions=[{ADMITTED: "true"}, labels])[0].hold is None


def test_a_pod_that_is_not_ready_or_is_terminating_is_held():
    assert listed(pod(ready="Unknown"))[0].hold == listed(pod(conditions=[]))[0].hold == "unready"
    leaving = pod(metadata={"deletionTimestamp": "2030-01-01T00:00:00Z"})
    assert listed(leaving)[0].hold == listed(leaving, revisions=[])[0].hold == "draining"
