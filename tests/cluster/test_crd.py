"""The CRD on a real API server. It stands in a group of its own, where no operator or chart meets it."""

import json
import re
from pathlib import Path

import pytest
import yaml

from kvbaton.spec.deployment import GROUP, Spec
from kvbaton.spec.manifest import parse_manifest, parse_resource
from kvbaton.spec.owned import MAX_ARGS
from kvbaton.spec.status import Status
from tests.spec.verdicts import BAD, GOOD, owned_spellings, resource

pytestmark = pytest.mark.cluster

ROOT = Path(__file__).parents[2]
OWN_GROUP = "schema.example.com"
KIND = f"mdep.{OWN_GROUP}"


def regrouped(text):
    return text.replace(GROUP, OWN_GROUP)


@pytest.fixture(scope="module", autouse=True)
def crd(kubectl):
    text = regrouped((ROOT / "charts/kvbaton/files/crd.yaml").read_text())
    kubectl("apply", "-f", "-", input=text)
    # Waiting for a condition fails outright while there are none.
    kubectl("wait", "--for=jsonpath={.status.conditions[0].type}", "-f", "-", input=text)
    kubectl("wait", "--for=condition=Established", "-f", "-", input=text)
    yield
    kubectl("delete", "-f", "-", input=text)


@pytest.fixture
def judge(kubectl):
    """The resource as the API server would store it, or its refusal."""

    def run(text, check=True):
        command = ("create", "--dry-run=server", "-o", "json", "-f", "-")
        answer = kubectl(*command, input=regrouped(text), check=check)
        return json.loads(answer) if answer.startswith("{") else answer

    return run


@pytest.mark.parametrize("fields", GOOD)
def test_a_good_spec_is_stored_as_what_the_file_means(judge, fields):
    text = resource(fields)
    assert Spec.model_validate(judge(text)["spec"]) == parse_resource(text.encode()).spec


@pytest.mark.parametrize(("fields", "path", "words"), BAD, ids=[fields[:60] for fields, _, _ in BAD])
def test_a_bad_spec_is_refused_at_apply_by_its_field(judge, fields, path, words):
    refusal = judge(resource(fields), check=False)
    assert isinstance(refusal, str)
    assert path in refusal
    assert words in refusal
    assert "evaluating rule" not in refusal


def test_an_owned_flag_is_refused_in_every_spelling(judge):
    spellings = owned_spellings()
    for start in range(0, len(spellings), MAX_ARGS):
        args = spellings[start : start + MAX_ARGS]
        refusal = judge(resource({"engineArgs": args}), check=False)
        refused = set(map(int, re.findall(r"engineArgs\[(\d+)\]: .* cannot be set here", refusal)))
        assert [arg for index, arg in enumerate(args) if index not in refused] == []


def test_the_longest_lists_stay_within_the_rules_budget(judge):
    lists = {"engineArgs": ["--seed"] * MAX_ARGS, "env": [{"name": f"A{n}"} for n in range(256)]}
    assert judge(resource(lists | {"prefill": lists, "decode": lists}))["spec"]["decode"]["env"]


def test_unquoted_values_are_read_as_kubectl_reads_them(judge):
    values = (
        "y, No, on, 1e3, 1.50, 2.0, 017, 0o17, 089, 0x1F, 1_000, _1, -0, +1, 1:30, 2026-01-02, '5', ~, =, a"
    )
    text = resource("{}") + (
        f"  podTemplate: {{spec: &all {{values: [{values}], 7: seven}}}}\n"
        "  decode: {podTemplate: {spec: {<<: *all}}, engineArgs: [--seed, 017, 1_000, '017']}\n"
    )
    assert Spec.model_validate(judge(text)["spec"]) == parse_resource(text.encode()).spec


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_an_example_applies_and_still_loads_when_read_back(kubectl, namespace, example):
    (text,) = [text for text in example.read_text().split("\n---\n") if "kind: ModelDeployment" in text]
    stored = kubectl("apply", "-n", namespace, "-o", "yaml", "-f", "-", input=regrouped(text))
    assert parse_manifest(stored.replace(OWN_GROUP, GROUP).encode()) == parse_manifest(example.read_bytes())


def test_explain_reaches_every_depth(kubectl):
    def explain(path):
        return " ".join(kubectl("explain", f"--api-version={OWN_GROUP}/v1alpha1", f"mdep.{path}").split())

    assert "Ranks that share each layer." in explain("spec.decode.tensorParallel")
    assert "The key within the Secret." in explain("spec.weights.tokenSecret")
    assert "The bandwidth measured." in explain("status.transfer")


def test_scale_and_get_work_on_a_resource_that_never_mentioned_decode(kubectl, namespace):
    def run(*args, **options):
        return kubectl(*args, "-n", namespace, **options)

    run("apply", "-f", "-", input=regrouped(resource("{}")))
    run("scale", KIND, "chat", "--replicas=3")
    assert run("get", KIND, "chat", "-o", "jsonpath={.spec.decode.replicas}") == "3"
    assert "spec.decode.replicas" in run("scale", KIND, "chat", "--replicas=0", check=False)

    ready = {"type": "Ready", "status": "True", "reason": "Serving", "message": ""}
    scaling = ready | {"type": "Autoscaling", "reason": "FollowingLoad"}
    times = {"observedGeneration": 2, "lastTransitionTime": "2026-01-02T03:04:05Z"}
    role = {"replicas": 2, "readyReplicas": 2, "updatedReplicas": 2, "revision": "a", "selector": "a=b"}
    status = Status.model_validate(
        {
            "observedGeneration": 2,
            "url": "http://chat:8000/v1",
            "conditions": [ready | times, scaling | times],
            "prefill": role | {"summary": "2/2"},
            "decode": role | {"summary": "2/3"},
        }
    )
    report = yaml.safe_load(regrouped(resource("{}"))) | {"status": status.model_dump(exclude_none=True)}
    del report["spec"]
    run("apply", "--server-side", "--subresource=status", "-f", "-", input=json.dumps(report))

    head, row = (line.split() for line in run("get", KIND).splitlines())
    assert head == ["NAME", "READY", "PREFILL", "DECODE", "REASON", "AUTOSCALING", "AGE"]
    assert row[:-1] == ["chat", "True", "2/2", "2/3", "Serving", "FollowingLoad"]
    assert run("get", KIND, "-o", "wide").split()[-2:] == ["a/b", "http://chat:8000/v1"]
    scale = json.loads(run("get", KIND, "chat", "--subresource=scale", "-o", "json"))
    assert scale["status"] == {"replicas": 2, "selector": "a=b"}
    run("wait", KIND, "chat", "--for=condition=Ready", "--timeout=5s")
