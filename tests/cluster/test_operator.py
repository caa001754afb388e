"""The operator, from the chart and its image, on what needs no running engine."""

import json
import subprocess
import sys

import httpx
import pytest
import yaml

from tests.cluster.installed import CRD, RELEASE, Resource, example, install, installed

pytestmark = pytest.mark.cluster

NPU = "huawei.com/Ascend910"
UNPLACED = {"spec": {"nodeSelector": {"no-such": "node"}}}
# No engine or router of it ever runs.
IDLE = {"model": "a/b", "accelerator": "cuda", "router": {"podTemplate": UNPLACED}}


@pytest.fixture(scope="module", autouse=True)
def release(helm, kubectl):
    with installed(helm, kubectl):
        yield


@pytest.fixture
def chat(kubectl, namespace):
    yield Resource(kubectl, namespace)
    kubectl("delete", "modeldeployments", "--all", "--namespace", namespace, check=False)


@pytest.fixture
def advertise(kubectl):
    def advertise(count):
        amounts = {NPU: count and str(count)}
        status = json.dumps({"status": {"capacity": amounts, "allocatable": amounts}})
        kubectl("patch", "node", "e2e-node", "--subresource=status", "--type=merge", "--patch", status)

    yield advertise
    advertise(None)


@pytest.fixture
def claim(chat):
    """The claim `weights`, bound to a volume."""
    size = {"storage": "1Gi"}
    both = {"accessModes": ["ReadOnlyMany"], "storageClassName": chat.namespace}
    volume = {"kind": "PersistentVolume", "metadata": {"name": chat.namespace}}
    volume["spec"] = both | {"capacity": size, "hostPath": {"path": "/weights"}}
    claim = {"kind": "PersistentVolumeClaim", "metadata": {"name": "weights"}}
    claim["spec"] = both | {"resources": {"requests": size}}
    objects = yaml.safe_dump_all({"apiVersion": "v1"} | each for each in (volume, claim))
    chat.kubectl("apply", "--filename", "-", input=objects)
    chat.kubectl("wait", "pvc/weights", "--for=jsonpath={.status.phase}=Bound")
    yield
    chat.kubectl("delete", "--wait=false", "--filename", "-", input=objects)


def made(chat):
    """The operator's own objects, by kind and name."""
    owned = (
        each for each in chat.children() if "ModelDeployment" in str(each["metadata"].get("ownerReferences"))
    )
    return {(each["kind"], each["metadata"]["name"]): each for each in owned}


def placed(chat):
    return [pod for role in ("prefill", "decode") for pod in chat.pods(role) if pod["spec"].get("nodeName")]


def test_status_names_each_cause_and_one_broken_resource_stalls_no_other(kubectl, chat):
    def on_cpu(**fields):
        return (
            IDLE | {"accelerator": "cpu", "resources": {"requests": {"cpu": "1m", "memory": "1Mi"}}} | fields
        )

    def template(**pod):
        return on_cpu(podTemplate={"spec": pod})

    causes = {
        "devices": (IDLE, "Unschedulable", "Insufficient nvidia.com/gpu"),
        "image": (on_cpu(image="localhost/absent:1"), "ImagePullFailed", "localhost/absent:1"),
        "token": (
            on_cpu(weights={"tokenSecret": {"name": "hub", "key": "k"}}),
            "CannotStart",
            'secret "hub"',
        ),
        "folder": (on_cpu(weights={"hostPath": "/no/such/folder"}), "CannotStart", "/no/such/folder"),
        "claim": (on_cpu(weights={"persistentVolumeClaim": "models"}), "Unschedulable", '"models" not found'),
        "typo": (template(nodeSelectors={"a": "b"}), "Refused", "nodeSelectors"),
        "account": (template(serviceAccountName="nobody"), "Refused", "nobody"),
        "gang": (IDLE | {"scheduling": {"gang": "volcano"}}, "Refused", "Volcano"),
        "taken": (IDLE, "Refused", "that name is taken"),
    }
    chat.kubectl("create", "service", "clusterip", "taken", "--tcp=80")
    theirs = chat.get("service", "taken")
    resources = {name: Resource(kubectl, chat.namespace, name).apply(causes[name][0]) for name in causes}
    for name, (_, reason, cause) in causes.items():
        assert cause in resources[name].reaches("Ready", reason, 120)
    assert chat.get("service", "taken") == theirs
    assert {reason for _, reason, _ in causes.values()} <= dict(chat.events()).keys()


def test_it_makes_what_render_prints(chat, tmp_path):
    resource = example("cuda-rdma")
    resource["metadata"] = {"name": "chat", "namespace": chat.namespace}
    resource["spec"]["router"] = IDLE["router"]
    (tmp_path / "chat.yaml").write_text(yaml.safe_dump(resource))
    command = [sys.executable, "-m", "kvbaton", "render", "-f", tmp_path / "chat.yaml"]
    rendered = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    chat.apply(resource["spec"]).reaches("Ready", "Unschedulable")
    objects = [each for each in yaml.safe_load_all(rendered) if each["kind"] != "Secret"]
    assert {(each["kind"], each["metadata"]["name"]) for each in objects} == made(chat).keys() - {
        ("Secret", "chat-peers")
    }
    # A conflict would mean that the operator has set some field to another value.
    chat.kubectl(
        "apply", "--server-side", "--dry-run=server", "--filename", "-", input=yaml.safe_dump_all(objects)
    )


@pytest.mark.parametrize("hurried", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_changed_secret_changes_the_keys_and_restarts_nothing(chat, hurried):
    def write(keys):
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "door"}}
        chat.kubectl("apply", "--filename", "-", input=json.dumps(secret | {"stringData": {"k": keys}}))

    def accepted():
        with httpx.Client(base_url=f"http://{pod['status']['podIP']}:8000", trust_env=False) as http:
            sent = {key: {"Authorization": f"Bearer {key}"} for key in ("old", "kept", "new")}
            return {key for key in sent if http.get("/fleet", headers=sent[key]).is_success}

    write("old\nkept")
    fields = {"router": {"split": "auto", "maxQueue": 0}, "kvTransfer": {"codec": "auto"}}
    chat.apply(IDLE | fields | {"apiKeySecret": {"name": "door", "key": "k"}}).reaches("RouterReady", "Ready")
    (pod,), runs = chat.pods("router"), chat.runs("router")
    assert accepted() == {"old", "kept"}
    write("kept\nnew\n")
    if hurried:
        chat.kubectl("annotate", "pods", "--selector", "kvbaton.io/role=router", "keys=2")
    chat.until(lambda: accepted() == {"kept", "new"}, "the keys have changed", 180)
    assert chat.runs("router") == runs


def test_it_repairs_drift_unless_paused(chat):
    chat.apply(IDLE).reaches("Ready", "Unschedulable")
    names = made(chat).keys()
    chat.kubectl("annotate", "modeldeployment/chat", "kvbaton.io/paused=true")
    chat.reaches("RolledOut", "Paused")
    chat.kubectl("delete", "service/chat", "networkpolicy/chat")
    chat.kubectl("scale", "deployment/chat-router", "--replicas=0")
    chat.kubectl("label", "poddisruptionbudget/chat-decode", "app.kubernetes.io/managed-by-")
    chat.patch(decode={"replicas": 2}).reaches("RolledOut", "Paused")
    assert len(made(chat)) == len(names) - 3
    chat.kubectl("annotate", "modeldeployment/chat", "kvbaton.io/paused-")
    chat.patch(decode={"replicas": 1}).until(lambda: made(chat).keys() == names, "all is back")
    chat.until(lambda: len(chat.pods("router")) == 1, "the router is back")
    chat.kubectl("delete", "service/chat")
    chat.until(lambda: ("DriftRepaired", "Service chat had been deleted") in chat.events(), "it is told")


def test_an_hpa_and_kubectl_scale_set_decode_unless_it_is_autoscaled(chat):
    def has(count):
        chat.until(lambda: len(chat.pods("decode")) == count and chat.status, f"{count} decode engines")

    chat.apply(IDLE).reaches("Ready", "Unschedulable")
    # With no metrics, an HPA still keeps to its own minimum.
    chat.kubectl("autoscale", "modeldeployment/chat", "--min=2", "--max=9")
    has(2)
    chat.patch(autoscaling={"decode": {"maxReplicas": 3}, "firstToken": "2s", "tokenGap": "50ms"})
    chat.reaches("Autoscaling", "WaitingForEngines", 60)
    chat.kubectl("patch", "hpa/chat", "--patch", json.dumps({"spec": {"minReplicas": 4}}))
    chat.until(lambda: "ReplicasIgnored" in dict(chat.events()), "the HPA is warned of")
    has(2)
    chat.patch(autoscaling=None)
    has(4)
    chat.kubectl("delete", "hpa/chat")
    chat.kubectl("scale", "modeldeployment/chat", "--replicas=1")
    has(1)
    assert not chat.condition("Autoscaling")


def test_a_restarted_operator_changes_nothing(chat, kubectl):
    def versions():
        return {
            name: each["metadata"].get("generation", each["metadata"]["uid"])
            for name, each in made(chat).items()
        }

    chat.apply(IDLE).reaches("Ready", "Unschedulable")
    before = versions()
    kubectl("delete", "pods", "--all", "--namespace", "kvbaton")
    chat.patch(scheduling={"deadlineSeconds": 301}).reaches("Ready", "Unschedulable")
    assert versions() == before


@pytest.mark.parametrize(
    ("name", "prefill", "decode"),
    [("ascend-qwen3-235b", [16], [16, 16]), ("ascend-deepseek-v3.1", [16, 16], [16, 16])],
)
def test_ascend_examples_are_placed_with_their_npus(chat, advertise, claim, name, prefill, decode):
    spec = example(name)["spec"]
    chat.apply(spec | {"router": IDLE["router"]})
    assert f"Insufficient {NPU}" in chat.reaches("DecodeReady", "Unschedulable")
    advertise(sum(prefill + decode))  # one node stands for all of them
    chat.until(lambda: len(placed(chat)) == len(prefill + decode), "every pod is placed", 120)
    assert [
        int(pod["spec"]["containers"][0]["resources"]["limits"][NPU]) for pod in placed(chat)
    ] == prefill + decode
    chat.delete()


@pytest.mark.slow
def test_a_half_placed_engine_gives_its_devices_back(chat, advertise):
    advertise(8)
    spec = {
        "accelerator": "ascend",
        "decode": {"nodes": 2, "tensorParallel": 16},
        "scheduling": {"deadlineSeconds": 20},
    }
    chat.apply(IDLE | spec | {"router": IDLE["router"] | {"split": "never"}})
    chat.until(lambda: len(placed(chat)) == 1, "one pod is placed")
    chat.reaches("DecodeReady", "HalfPlaced", 60)
    chat.until(lambda: not placed(chat), "the devices are free")
    advertise(16)
    chat.until(lambda: len(placed(chat)) == 2, "both pods are placed", 120)
    chat.delete()


@pytest.mark.slow
def test_a_release_for_one_namespace_leaves_the_others_alone(chat, helm, kubectl):
    install(helm, "--set", f"watchNamespace={chat.namespace}")
    elsewhere = Resource(kubectl, "default").apply(IDLE)
    try:
        chat.apply(IDLE).reaches("Ready", "Unschedulable")
        assert not elsewhere.status
    finally:
        elsewhere.delete()
        install(helm, "--reset-values")


@pytest.mark.parametrize("first", ["resource", "release"])
def test_nothing_is_left_or_stuck_whichever_is_deleted_first(chat, helm, kubectl, first):
    install(helm)
    chat.apply(IDLE).reaches("Ready", "Unschedulable")
    assert "finalizers" not in chat.get("modeldeployment", "chat")["metadata"]
    if first == "resource":
        chat.delete()
    helm("uninstall", *RELEASE, "--wait")
    assert bool(chat.get("modeldeployments") and chat.children()) == (first == "release")
    chat.delete()
    kinds = "deployments,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings"
    assert not kubectl("get", kinds, "--all-namespaces", "--selector", "app.kubernetes.io/name=kvbaton")
    kubectl("delete", CRD, "--timeout=60s")
