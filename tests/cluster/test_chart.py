"""The chart, with real Helm. These tests remove the CRD, so no other test's release may be alive."""

import json
import re
import shlex
import shutil
import time
import tomllib
from pathlib import Path

import pytest
import yaml

from kvbaton.operator.settings import default_images
from kvbaton.protocol.cluster import ENGINE, POD_INDEX
from tests.operator.world import World

pytestmark = pytest.mark.cluster

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/kvbaton"
CRD = "crd/modeldeployments.kvbaton.io"
# Where only Helm's work is under test, the operator's pod need not start.
UNPLACED = ("--set", "nodeSelector.no-such=node")
MONITORED = (
    *("--set", "monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true"),
    *("--set", "monitoring.scrapers={monitoring/prometheus},monitoring.labels.release=stack"),
)
RESOURCE = "{apiVersion: kvbaton.io/v1alpha1, kind: ModelDeployment, metadata: {name: a}, spec: {model: m}}"


@pytest.fixture
def rendered(helm):
    def render(*flags):
        return {one["kind"]: one for one in yaml.safe_load_all(helm("template", "one", CHART, *flags)) if one}

    return render


@pytest.fixture
def install(helm, kubectl, namespace):
    """Installs or upgrades a release, on a cluster that starts and ends with no CRD."""
    releases = set()

    def install(name, *flags, chart=CHART, into=namespace, check=True):
        releases.add((name, into))
        return helm("upgrade", "--install", name, chart, "--namespace", into, *flags, check=check)

    kubectl("delete", CRD, "--ignore-not-found")
    yield install
    for name, into in releases:
        helm("uninstall", name, "--namespace", into, "--ignore-not-found")
    kubectl("delete", CRD, "--ignore-not-found")


@pytest.fixture
def newer_chart(tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "kvbaton")
    crd = yaml.safe_load((chart / "files/crd.yaml").read_text())
    spec = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    spec["properties"]["addedLater"] = {"type": "string"}
    (chart / "files/crd.yaml").write_text(yaml.safe_dump(crd))
    return chart


@pytest.fixture
def other_namespace(kubectl, namespace):
    kubectl("create", "namespace", f"{namespace}-other")
    yield f"{namespace}-other"
    kubectl("delete", "namespace", f"{namespace}-other", "--wait=false")


@pytest.fixture
def may(kubectl):
    def may(user, action, *where):
        answer = kubectl("auth", "can-i", *action.split(), "--as", user, *where, check=False).split()[0]
        assert answer in ("yes", "no")
        return answer == "yes"

    return may


def pod_of(objects):
    return objects["Deployment"]["spec"]["template"]["spec"]


def images_of(objects):
    args = pod_of(objects)["containers"][0]["args"]
    return dict(arg.split("=")[1:] for arg in args if arg.startswith("--image="))


def test_it_passes_helms_lint(helm):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART)


def test_chart_package_and_images_have_one_version(rendered):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version
    objects = rendered()
    assert images_of(objects) == default_images()
    assert pod_of(objects)["containers"][0]["image"] == f"localhost/kvbaton:{version}"


def test_one_prefix_names_every_image_and_each_can_be_replaced(rendered):
    pinned = f"example.com/own@sha256:{'0' * 64}"
    values = f"images.registry=example.com:5000/team/,images.tag=next,images.ascend-a3={pinned}"
    assert images_of(rendered("--set", values)) == {
        "control": "example.com:5000/team/kvbaton:next",
        "cpu": "example.com:5000/team/kvbaton-cpu:next",
        "cuda": "example.com:5000/team/kvbaton-cuda:next",
        "ascend-a2": "example.com:5000/team/kvbaton-ascend-a2:next",
        "ascend-a3": pinned,
    }


def test_placement_and_pull_secrets_reach_the_pod(rendered):
    values = {
        "imagePullSecrets": [{"name": "registry"}],
        "nodeSelector": {"pool": "system"},
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}},
    }
    flags = [f"--set-json={name}={json.dumps(value)}" for name, value in values.items()]
    pod = pod_of(rendered(*flags, "--set", "resources.limits.memory=1Gi"))
    assert {name: pod[name] for name in values} == values
    assert pod["containers"][0]["resources"]["limits"] == {"memory": "1Gi"}


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("replicas=2", "replicas"),
        ("images.rocm=some/image", "rocm"),
        ("images.registry=https://example.com", "registry"),
        ("images.tag=a b", "tag"),
        ("watchNamespace=Not_One", "watchNamespace"),
        ("crd.manage=perhaps", "manage"),
        ("imagePullSecrets[0]=bare", "imagePullSecrets"),
        ("resources.limit.cpu=1", "limit"),
        ("logFormat=xml", "logFormat"),
        ("monitoring.scrapers={prometheus}", "scrapers"),
        ("monitoring.serviceMonitor=true", "serviceMonitor"),
    ],
)
def test_bad_values_are_refused_by_name(helm, setting, named):
    output = helm("template", "one", CHART, "--set", setting, check=False)
    assert "schema" in output
    assert named in output
    assert "kind: Deployment" not in output


def test_monitoring_is_off_unless_asked_for(rendered):
    added = {"PodMonitor", "PrometheusRule", "ConfigMap"}
    assert not added & {*rendered(), *rendered("--set", "monitoring=null,logFormat=null")}
    objects = rendered(*MONITORED, "--set", "logFormat=json")
    assert all(objects[kind]["metadata"]["labels"]["release"] == "stack" for kind in added)
    assert objects["ConfigMap"]["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert objects["ConfigMap"]["data"] == {"kvbaton.json": (CHART / "files/dashboard.json").read_text()}
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert objects["PodMonitor"]["spec"]["namespaceSelector"] == {"any": True}
    args = pod_of(objects)["containers"][0]["args"]
    assert {"--scraper=monitoring/prometheus", "--log-format=json"} <= set(args)


def test_a_pod_monitor_that_could_not_reach_engines_is_refused(helm):
    output = helm("template", "one", CHART, "--set", "monitoring.podMonitor=true", check=False)
    assert "needs monitoring.scrapers" in output


def test_a_release_for_one_namespace_scrapes_and_alerts_only_there(rendered):
    objects = rendered(*MONITORED, "--set", "watchNamespace=team")
    assert objects["PodMonitor"]["spec"]["namespaceSelector"] == {"matchNames": ["team"]}
    for rule in objects["PrometheusRule"]["spec"]["groups"][0]["rules"]:
        assert rule["expr"].count("{") == rule["expr"].count('{namespace="team", ') > 0


def targets(monitor, pod):
    """As Prometheus makes them: one for each named port that the relabelings keep."""
    labels = pod["metadata"]["labels"]
    if ENGINE in labels:  # a StatefulSet's controller adds it
        labels = labels | {POD_INDEX: pod["metadata"]["name"].rpartition("-")[2]}
    meta = {"__meta_kubernetes_pod_label_" + re.sub(r"\W", "_", name): labels[name] for name in labels}
    meta["__meta_kubernetes_pod_name"] = pod["metadata"]["name"]
    ports = {port.get("name"): port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}
    for endpoint in monitor["podMetricsEndpoints"]:
        steps = [(step, meta.get(*step["sourceLabels"], "")) for step in endpoint["relabelings"]]
        kept = all(re.fullmatch(step["regex"], value) for step, value in steps if step["action"] == "keep")
        if (
            kept
            and endpoint["port"] in ports
            and monitor["selector"]["matchLabels"].items() <= labels.items()
        ):
            made = {step["targetLabel"]: value for step, value in steps if step["action"] == "replace"}
            yield made | {"port": ports[endpoint["port"]]}


def test_the_pod_monitor_selects_routers_and_the_first_pod_of_each_engine(rendered):
    monitor = rendered(*MONITORED)["PodMonitor"]["spec"]
    world = World(decode={"replicas": 2, "nodes": 2, "tensorParallel": 2}).run()
    pods = [pod for role in ("router", "prefill", "decode") for pod in world.pods(role)]
    found = [target for pod in pods for target in targets(monitor, pod)]
    assert len(pods) == 6
    assert [(each["model_deployment"], each["component"], each["port"]) for each in found] == [
        ("chat", "router", 8000),
        ("chat", "prefill", 8100),
        *[("chat", "decode", 8200)] * 2,
    ]
    assert len({each["instance"] for each in found}) == 4


def test_with_no_values_the_operator_runs_under_the_restricted_policy(install, kubectl, namespace):
    kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    notes = install("one")
    kubectl("--namespace", namespace, "rollout", "status", "deployment/one-operator", "--timeout=180s")
    inside = ("--namespace", namespace, "exec", "deployment/one-operator", "--")
    assert kubectl(*inside, "id", "-u").strip() == "65532"
    assert "Read-only file system" in kubectl(*inside, "touch", "/var/tmp/file", check=False)

    assert "make images" in notes
    first_resource = notes.partition("<<EOF\n")[2].partition("\nEOF")[0]
    assert "chat created" in kubectl("apply", "--dry-run=server", "--filename=-", input=first_resource)


def test_the_operator_may_do_its_work_and_no_more(install, may, namespace):
    install("one", *UNPLACED)
    operator = f"system:serviceaccount:{namespace}:one-operator"
    needed = [
        "watch modeldeployments.kvbaton.io",
        "patch modeldeployments.kvbaton.io --subresource=status",
        "patch statefulsets",
        "create secrets",
        "list events",
    ]
    needless = [
        "delete pods",
        "patch modeldeployments.kvbaton.io",
        "get secrets",
        "list secrets",
        "create pods",
        "create pods --subresource=exec",
        "escalate roles",
        "bind roles",
        "create clusterrolebindings",
        "patch customresourcedefinitions",
        "list nodes",
    ]
    assert [action for action in needed + needless if may(operator, action, "--all-namespaces")] == needed


def test_it_can_grant_routers_their_rights_but_no_others(install, kubectl, namespace):
    install("one", *UNPLACED, "--set", f"watchNamespace={namespace}")
    operator = f"system:serviceaccount:{namespace}:one-operator"
    role = ("--namespace", namespace, "--as", operator, "create", "role", "--verb=list,watch")
    assert "created" in kubectl(*role, "router", "--resource=pods,controllerrevisions.apps")
    assert "not currently held" in kubectl(*role, "reader", "--resource=secrets", check=False)


def test_the_built_in_roles_cover_the_resource(install, kubectl, may, namespace):
    install("one", *UNPLACED)
    for role in ("view", "edit"):
        kubectl("-n", namespace, "create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
    # A controller gathers the rules, a moment after the install.
    deadline = time.monotonic() + 30
    while not may("edit", "list modeldeployments.kvbaton.io", "-n", namespace):
        assert time.monotonic() < deadline
    actions = [f"{verb} modeldeployments.kvbaton.io" for verb in ("list", "create", "patch")]
    actions += [f"{actions[-1]} --subresource={part}" for part in ("scale", "status")]
    assert [may("view", action, "-n", namespace) for action in actions] == [True, False, False, False, False]
    assert [may("edit", action, "-n", namespace) for action in actions] == [True, True, True, True, False]


def test_two_releases_share_a_cluster_by_namespace(install, may, namespace, other_namespace):
    for own in (namespace, other_namespace):
        install("one", *UNPLACED, "--set", f"watchNamespace={own}", into=own)
    for own, theirs in ((namespace, other_namespace), (other_namespace, namespace)):
        operator = f"system:serviceaccount:{own}:one-operator"
        assert may(operator, "list pods", "--namespace", own)
        assert not may(operator, "list pods", "--namespace", theirs)


def test_a_second_operator_for_the_same_resources_is_refused(install, namespace):
    scoped = ("--set", f"watchNamespace={namespace}")
    install("one", *UNPLACED, *scoped)
    for flags in (scoped, ()):
        refusal = install("two", *flags, check=False)
        assert f"{namespace}/one-operator already watches the namespace {namespace}" in refusal
    install("one", *UNPLACED)
    assert "already watches all namespaces" in install("two", *scoped, check=False)


def test_a_namespaces_own_administrator_can_install_it(install, kubectl, namespace):
    kubectl("create", "--filename", CHART / "files/crd.yaml")
    own = ("--namespace", namespace)
    kubectl(*own, "create", "rolebinding", "owner", "--clusterrole=cluster-admin", "--user=owner")
    values = f"watchNamespace={namespace},crd.manage=false"
    assert "STATUS: deployed" in install("one", *UNPLACED, "--set", values, "--kube-as-user=owner")


def test_an_upgrade_updates_the_crd(install, kubectl, newer_chart):
    install("one", *UNPLACED)
    assert "addedLater" not in kubectl("get", CRD, "--output=json")
    install("one", *UNPLACED, chart=newer_chart)
    assert "addedLater" in kubectl("get", CRD, "--output=json")


def test_uninstalling_leaves_only_the_crd_and_users_resources(install, helm, kubectl, namespace):
    own = ("--namespace", namespace)
    install("one", *UNPLACED)
    kubectl("wait", CRD, "--for=condition=Established")
    kubectl(*own, "create", "--filename=-", input=RESOURCE)
    helm("uninstall", "one", *own, "--wait")

    kinds = "deployments,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings"
    assert kubectl(*own, "get", kinds, "--selector=app.kubernetes.io/name=kvbaton", "--output=name") == ""
    assert "deleted" in kubectl(*own, "delete", "modeldeployment/a", "--timeout=20s")


def test_it_installs_again_under_any_name(install, helm, kubectl, namespace, other_namespace):
    for name, into in (("one", namespace), ("one", namespace), ("two", other_namespace)):
        assert "STATUS: deployed" in install(name, *UNPLACED, into=into)
        helm("uninstall", name, "--namespace", into, "--wait")
        assert kubectl("get", CRD, "--output=name")


def test_another_releases_older_crd_is_refused_with_a_cure_that_works(
    install, kubectl, namespace, other_namespace, newer_chart
):
    first = (*UNPLACED, "--set", f"watchNamespace={namespace}")
    second = (*UNPLACED, "--set", f"watchNamespace={other_namespace}")
    install("one", *first)
    refusal = install("two", *second, chart=newer_chart, check=False)
    cure = [shlex.split(line)[1:] for line in refusal.splitlines() if line.startswith("  kubectl ")]
    assert cure, refusal
    for command in cure:
        kubectl(*command)
    install("two", *second, chart=newer_chart)

    # The first release no longer holds the CRD, and neither deletes it nor takes it back.
    assert "crd.manage=false" in install("one", *first, check=False)
    install("one", *first, "--set", "crd.manage=false")
    assert "addedLater" in kubectl("get", CRD, "--output=json")
