import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.operator.names import Owner, stem
from kvbaton.operator.overlay import overlay
from tests.operator.world import World

EXAMPLES = Path(__file__).parents[2] / "examples"


def made(kind, **spec):
    return [each for each in World(**spec).plan().apply if each["kind"] == kind]


def pod(role="decode", **spec):
    (found,) = (each for each in made("StatefulSet", **spec) if role in each["metadata"]["name"])
    return found["spec"]["template"]["spec"]


def container(role="decode", **spec):
    return pod(role, **spec)["containers"][0]


def env(**spec):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in container(**spec)["env"]}


def render(file):
    return subprocess.run(
        [sys.executable, "-m", "kvbaton", "render", "-f", file], capture_output=True, text=True
    )


names = st.from_regex(r"[a-z0-9]([-a-z0-9.]{0,70}[a-z0-9])?(-engines|-router|-0123abcd)?", fullmatch=True)


@settings(max_examples=25)
@given(names, names)
def test_any_two_names_give_valid_and_distinct_objects(one, other):
    found = []
    for name in {one, other, f"{one}-engines", f"{one}-router", stem(one)}:
        world = World(decode={"replicas": 2, "nodes": 2, "dataParallel": 2})
        world.resource["metadata"]["name"] = name
        found += [(each["kind"], each["metadata"]["name"]) for each in world.plan().apply]
    assert len(set(found)) == len(found)
    for _, name in found:
        assert re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name)
        assert len(name) <= 52 - len("1023") + 1


def test_only_our_own_objects_are_claimed():
    owner = Owner("chat", "ns", "first")

    def claims(name, **metadata):
        return owner.claims({"kind": "Service", "metadata": {"name": name, **metadata}})

    assert claims("chat", ownerReferences=[owner.reference])
    assert claims("chat", labels=owner.labels())  # an orphan
    assert not claims("chat")
    assert not claims("chat-copy", labels=owner.labels())
    assert not claims("chat", labels=owner.labels(), ownerReferences=[{"kind": "Other", "name": "chat"}])


@pytest.mark.parametrize(
    ("spec", "limits"),
    [
        ({"accelerator": None, "decode": {"tensorParallel": 4}}, {"huawei.com/Ascend910": "4"}),
        (
            {
                "accelerator": "ascend",
                "ascend": {"generation": "A3", "resourceName": "huawei.com/ascend-1980"},
                "decode": {"tensorParallel": 4, "dataParallel": 8, "nodes": 2},
            },
            {"huawei.com/ascend-1980": "16"},
        ),
        ({"accelerator": "cuda", "decode": {"tensorParallel": 2}}, {"nvidia.com/gpu": "2"}),
        ({"accelerator": "cpu"}, None),
    ],
)
def test_a_pod_asks_for_its_share_of_the_devices(spec, limits):
    assert container(**spec)["resources"].get("limits") == limits


def test_ascend_pods_get_their_image_mounts_and_variables():
    a2, a3 = ({"accelerator": "ascend", "ascend": {"generation": each}} for each in ("A2", "A3"))
    assert ["ascend-a2" in container(**a2)["image"], "ascend-a3" in container(**a3)["image"]] == [True, True]
    mounts = {mount["mountPath"] for mount in container(**a2)["volumeMounts"]}
    assert {"/etc/hccn.conf", "/usr/local/Ascend/driver", "/dev/shm"} <= mounts
    assert env(**a2)["HCCL_BUFFSIZE"] != env(**a3)["HCCL_BUFFSIZE"]
    assert env(accelerator="ascend", ascend={"fabric": "roce"})["HCCL_INTRA_ROCE_ENABLE"] == "1"
    assert not [name for name in env() if name.startswith("HCCL")]


def test_a_role_overrides_what_is_shared():
    spec = {
        "accelerator": "ascend",
        "env": [{"name": "HCCL_BUFFSIZE", "value": "1"}, {"name": "A", "value": "shared"}],
        "resources": {"limits": {"memory": "1Gi", "cpu": "2"}},
        "engineArgs": ["--additional-config", '{"a": 1, "b": 1}'],
        "decode": {
            "env": [{"name": "A", "value": "own"}],
            "resources": {"limits": {"cpu": "4"}},
            "engineArgs": ["--additional-config", '{"b": 2}'],
        },
    }
    assert (env(**spec)["HCCL_BUFFSIZE"], env(**spec)["A"], env(role="prefill", **spec)["A"]) == (
        "1",
        "own",
        "shared",
    )
    assert container(**spec)["resources"]["limits"] == {
        "huawei.com/Ascend910": "1",
        "memory": "1Gi",
        "cpu": "4",
    }
    assert yaml.safe_load(container(**spec)["args"][-1]) == {"a": 1, "b": 2}


def test_our_requests_never_exceed_a_users_limit():
    resources = container(accelerator="cpu", resources={"limits": {"memory": "1Gi"}})["resources"]
    assert "memory" not in resources["requests"]


def test_weights_on_a_volume_keep_the_models_name():
    spec = {"weights": {"persistentVolumeClaim": "models", "subPath": "qwen"}}
    args = container(**spec)["args"]
    assert (args[1], args[-2:]) == ("/models", ["--served-model-name", "a/b"])
    mount = {"name": "weights", "mountPath": "/models", "readOnly": True, "subPath": "qwen"}
    assert mount in container(**spec)["volumeMounts"]


def test_secrets_reach_only_the_pods_that_need_them():
    spec = {
        "weights": {"tokenSecret": {"name": "hub", "key": "t"}},
        "apiKeySecret": {"name": "door", "key": "k"},
    }
    assert env(**spec)["HF_TOKEN"] == {"secretKeyRef": {"name": "hub", "key": "t"}}
    assert "door" not in str(made("StatefulSet", **spec))
    router = str(made("Deployment", **spec))
    assert ("'door'" in router, "'hub'" in router) == (True, False)


def test_the_keys_are_a_file_that_the_kubelet_keeps_up_to_date():
    (router,) = made("Deployment", apiKeySecret={"name": "door", "key": "k"})
    found = router["spec"]["template"]["spec"]
    (volume,), (inner,) = found["volumes"], found["containers"]
    (item,), (mount,) = volume["secret"]["items"], inner["volumeMounts"]
    assert (item["key"], mount["name"], "subPath" in mount) == ("k", volume["name"], False)
    assert inner["args"][-2:] == ["--api-key-file", f"{mount['mountPath']}/{item['path']}"]
    assert "door" not in str(inner["env"])  # a key from there could not be revoked


def test_users_text_is_neither_run_nor_expanded():
    text = "$(KVBATON_SECRET); $$ `id`"
    found = container(engineArgs=["--chat-template", text], env=[{"name": "A", "value": text}])
    assert "command" not in found
    assert found["args"][-1] == found["env"][-1]["value"] == "$$(KVBATON_SECRET); $$$$ `id`"


def test_engines_on_a_nodes_network_get_ports_of_their_own():
    world = World(network={"host": True}, prefill={"replicas": 3}, decode={"replicas": 3}).run(120)
    world.set(engineArgs=["--seed", "1"]).run(10)
    pods = [each["spec"]["template"]["spec"] for each in world.of_kind("StatefulSet")]
    ports = [port["containerPort"] for each in pods for port in each["containers"][0]["ports"]]
    assert len(set(ports)) == len(ports) == 8 * 8
    assert all(each["hostNetwork"] for each in pods)


def test_each_engine_is_one_gang():
    spec = {"scheduling": {"gang": "volcano", "queue": "llm"}, "decode": {"nodes": 2, "dataParallel": 2}}
    gang, engine = made("PodGroup", **spec)[1], made("StatefulSet", **spec)[1]["spec"]["template"]
    assert gang["spec"] == {"minMember": 2, "queue": "llm"}
    assert engine["metadata"]["annotations"] == {"scheduling.k8s.io/group-name": gang["metadata"]["name"]}
    assert engine["spec"]["schedulerName"] == "volcano"


def test_a_pod_template_adds_replaces_and_removes_but_keeps_our_labels():
    template = {
        "metadata": {"labels": {"team": "a", "kvbaton.io/role": "other"}},
        "spec": {
            "containers": [{"name": "engine", "livenessProbe": None}, {"name": "sidecar", "image": "s"}],
            "volumes": [{"name": "cache", "hostPath": {"path": "/c"}}, {"name": "shm", "$patch": "delete"}],
        },
    }
    found = made("StatefulSet", decode={"podTemplate": template})[1]["spec"]["template"]
    engine, sidecar = found["spec"]["containers"]
    assert {"team": "a", "kvbaton.io/role": "decode"}.items() <= found["metadata"]["labels"].items()
    assert ("args" in engine, "livenessProbe" in engine, sidecar["image"]) == (True, False, "s")
    assert found["spec"]["volumes"] == [{"name": "cache", "hostPath": {"path": "/c"}}]


keys = st.sampled_from(["metadata", "labels", "spec", "containers", "env", "name", "volumes", "$patch"])
junk = st.recursive(
    st.none() | keys, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3)
)


@given(st.dictionaries(keys, junk, max_size=3))
def test_a_misshapen_template_is_left_for_the_api_server_to_refuse(template):
    ours = {"spec": pod()}
    assert (
        overlay(overlay(ours, template), {"metadata": {"labels": {"a": "b"}}})["metadata"]["labels"]["a"]
        == "b"
    )
    assert ours == {"spec": pod()}


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.yaml")), ids=lambda file: file.stem)
def test_every_example_renders_with_a_command_for_each_pod(file):
    done = render(file)
    if "kind: ModelDeployment" not in file.read_text():
        assert "one needs `kind: ModelDeployment`" in done.stderr
        return
    engines = [each for each in yaml.safe_load_all(done.stdout) if each["kind"] == "StatefulSet"]
    pods = {each["metadata"]["labels"]["kvbaton.io/role"]: each["spec"]["replicas"] for each in engines}
    assert done.stdout.count("\n#   python -m ") == sum(pods.values()) > 1


def test_a_rendered_command_gives_back_the_users_text_and_cannot_add_an_object(tmp_path):
    text = "it's\n---\nkind: Pod"
    resource = {"apiVersion": "kvbaton.io/v1alpha1", "kind": "ModelDeployment", "metadata": {"name": "chat"}}
    spec = {"model": "a/b", "decode": {"engineArgs": ["--chat-template", text]}}
    (tmp_path / "chat.yaml").write_text(yaml.safe_dump(resource | {"spec": spec}))
    printed = render(tmp_path / "chat.yaml").stdout
    assert "Pod" not in [each["kind"] for each in yaml.safe_load_all(printed)]
    comments = "\n".join(line[2:] for line in printed.splitlines() if line.startswith("#"))
    assert shlex.split(comments.partition("decode, pod 1 of 1:")[2])[-1] == text
