import json

import pytest
import yaml

from kvbaton.capacity import speeds as stored
from kvbaton.cli.main import app
from kvbaton.errors import KvbatonError
from kvbaton.spec.manifest import parse_resource
from tests.plan.conftest import SPEEDS

RATE = ("--request-rate", 6, "--input-len", 2000, "--output-len", 50)
STEADY = ("--first-token", "2s", "--token-gap", "26ms")  # which a prompt beside an answer would break
LOOSE = ("--first-token", "3s", "--token-gap", "200ms")
LIGHT = ("--request-rate", 0.5, "--input-len", 200, "--output-len", 20)
OWN = """\
apiVersion: v1
kind: Secret
metadata: {name: keys}
stringData: {keys: "y"}
---
apiVersion: kvbaton.io/v1alpha1
kind: ModelDeployment
metadata: {name: chat, namespace: llm, labels: {version: "1.10"}}
spec:
  model: org/Model-7B
  accelerator: cuda
  decode: &engines
    replicas: 9
    env: [{name: VERSION, value: 1.10}]
  prefill: {<<: *engines, tensorParallel: 2}
  router:
  podTemplate: {spec: {hostIPC: yes}}
---
"""


@pytest.fixture
def own(tmp_path):
    def write(more="", text=OWN):
        (file := tmp_path / "chat.yaml").write_text(text.removesuffix("---\n") + more + "---\n")
        return file

    return write


def test_standard_output_is_a_manifest_of_the_engines_that_were_measured(plan):
    ran = plan("--speeds", SPEEDS, *RATE, *STEADY)
    resource = parse_resource(ran.out.encode())
    spec, report = resource.spec, plan("--speeds", SPEEDS, *RATE, *STEADY, "--json").report
    assert (resource.metadata, spec.model, spec.accelerator) == ({"name": "model-7b"}, "org/Model-7B", "cuda")
    assert (spec.prefill.tensor_parallel, spec.router.split) == (2, "always")
    assert "2048" in spec.args_of("prefill")
    assert (report["choice"], report["manifest"], report["warnings"]) == ("split", ran.out, [])
    counts = report["split"]
    assert (counts["prefill"], counts["decode"]) == (spec.prefill.replicas, spec.decode.replicas) == (2, 1)
    assert counts["devices"] == 5
    assert "Split: 2 prefill + 1 decode on 5 devices" in ran.err
    assert "Not split: it misses the limits at the same cost, 5 devices" in ran.err


def test_it_says_when_not_splitting_is_better_and_can_be_overruled(plan):
    ran = plan("--speeds", SPEEDS, *LIGHT, *LOOSE)
    assert parse_resource(ran.out.encode()).spec.router.split == "never"
    assert "prefill" not in ran.out
    assert "Not splitting is better" in ran.err
    assert plan("--speeds", SPEEDS, *LIGHT, *LOOSE, "--split", "always", "--json").report["choice"] == "split"


def test_not_splitting_is_better_where_the_link_is_too_slow_for_any_count(plan, speeds):
    said = plan("--speeds", speeds(prefill__seconds__travel=0.1), *LIGHT, *LOOSE).err
    assert "Split: all requests get their first token late" in said
    assert "Not splitting is better" in said
    assert "is better" not in plan("--speeds", SPEEDS, *LIGHT, *LOOSE, "--split", "never").err


@pytest.mark.parametrize("split", ["always", "never"])
def test_the_manifest_renders_with_the_planned_counts(plan, tmp_path, capfd, split):
    report = plan("--speeds", SPEEDS, *RATE, *LOOSE, "--split", split, "--json").report
    (file := tmp_path / "planned.yaml").write_text(report["manifest"])
    app(["render", "-f", str(file)], standalone_mode=False)
    objects = [each for each in yaml.safe_load_all(capfd.readouterr().out) if "spec" in each]
    for role in ("prefill", "decode"):
        replicas = sum(
            each["spec"].get("replicas", 0) for each in objects if role in each["metadata"]["name"]
        )
        assert replicas == report[report["choice"]][role]


def test_a_users_manifest_keeps_all_but_its_counts(plan, own):
    text = plan("--speeds", SPEEDS, *RATE, *STEADY, "-f", own()).out
    secret, resource, _ = yaml.safe_load_all(OWN)
    resource["spec"]["prefill"]["replicas"], resource["spec"]["decode"]["replicas"] = 2, 1
    assert list(yaml.safe_load_all(text)) == [secret, resource]
    assert all(typed in text for typed in ("value: 1.10", "hostIPC: yes", '"y"'))


def test_autoscaling_gives_the_limits_and_loses_a_role_that_is_gone(plan, own):
    bounds = "prefill: {maxReplicas: 1}, decode: {maxReplicas: 3}"
    file = own(f"  autoscaling: {{{bounds}, firstToken: 2s, tokenGap: 26ms}}\n")
    assert "maxReplicas is 1, and this load takes 2" in plan("--speeds", SPEEDS, *RATE, "-f", file).err
    spec = parse_resource(plan("--speeds", SPEEDS, *LIGHT, "-f", file).out.encode()).spec
    assert (spec.router.split, spec.autoscaling.prefill, spec.replica_range("decode")) == (
        "never",
        None,
        (1, 3),
    )


def test_autoscaling_of_prefill_alone_does_not_hide_that_not_splitting_is_better(plan, own):
    file = own("  autoscaling: {prefill: {maxReplicas: 4}, firstToken: 2s, tokenGap: 26ms}\n")
    ran = plan("--speeds", SPEEDS, *LIGHT, "-f", file)
    assert parse_resource(ran.out.encode()).spec.autoscaling is None
    assert "autoscaling is left out" in ran.err


def test_a_manifest_that_a_cluster_would_refuse_is_never_printed(plan, own):
    with pytest.raises(KvbatonError, match=r"chat\.yaml: metadata\.name"):
        plan("--speeds", SPEEDS, *RATE, *STEADY, "-f", own(text=OWN.replace("name: chat", "name: My_Chat")))
    budget = "  autoscaling: {decode: {maxReplicas: 3}, maxDevices: 4, firstToken: 2s, tokenGap: 26ms}\n"
    file = own(budget, OWN.replace("replicas: 9", "replicas: 1"))
    with pytest.raises(KvbatonError, match=r"the plan is 2 prefill \+ 1 decode, but .*maxDevices"):
        plan("--speeds", SPEEDS, *RATE, "-f", file)


def test_a_manifest_that_must_split_does_and_one_that_did_not_may(plan, own):
    report = plan("--speeds", SPEEDS, *LIGHT, *LOOSE, "-f", own("  deterministic: true\n"), "--json").report
    assert report["choice"] == "split"
    assert "deterministic" in report["unsplit"]["reason"]
    unsplit = own(text=OWN.replace("router:", "router: {split: never}").replace("name: chat, ", ""))
    resource = parse_resource(plan("--speeds", SPEEDS, *RATE, *STEADY, "-f", unsplit).out.encode())
    assert (resource.spec.router.split, resource.metadata["name"]) == ("always", "model-7b")


def test_speeds_are_never_carried_over_to_other_sizes(plan, own, speeds):
    with pytest.raises(
        KvbatonError, match=r"prefill\.tensorParallel comes to 4, and the measured engines have 2"
    ):
        plan("--speeds", SPEEDS, *RATE, *STEADY, "-f", own(text=OWN.replace("Parallel: 2", "Parallel: 4")))
    report = plan("--speeds", speeds(decode__longest_prompt=0), *LIGHT, *LOOSE, "--json").report
    assert "decode cannot compute a prompt" in report["unsplit"]["reason"]
    alike = speeds(decode__longest_prompt=0, decode__tensor_parallel=2)
    assert plan("--speeds", alike, *LIGHT, *LOOSE, "--json").report["unsplit"]["devices"] == 2
    report = plan("--speeds", speeds(prefill=None), *LIGHT, *LOOSE, "--json").report
    assert (report["choice"], report["split"]["meets"]) == ("unsplit", False)


@pytest.mark.parametrize(("stated", "tokens"), [("1500", "1,500"), ("2k", "2,000"), ("2K", "2,048")])
def test_a_request_must_fit_the_manifests_context(plan, own, stated, tokens):
    with pytest.raises(KvbatonError, match=f"all requests are longer than the {tokens} tokens that fit"):
        plan("--speeds", SPEEDS, *RATE, *STEADY, "-f", own(f"  engineArgs: [--max-model-len, {stated}]\n"))


def test_the_manifests_seats_are_planned_for(plan, own):
    file = own(text=OWN.replace("replicas: 9", "replicas: 9\n    engineArgs: [--max-num-seqs, 2]"))
    assert plan("--speeds", SPEEDS, *RATE, *STEADY, "-f", file, "--json").report["split"]["decode"] >= 4


def test_prefixes_hit_only_if_the_manifest_caches_them(plan, own, tmp_path):
    request = {"input_length": 4100, "output_length": 2, "hash_ids": list(range(8))}
    rows = (json.dumps({"timestamp": 3000 * bool(n) + 200 * n} | request) for n in range(60))
    (trace := tmp_path / "shared.jsonl").write_text("\n".join(rows))
    flags = ("--speeds", SPEEDS, "--trace", trace, *LOOSE, "--split", "never", "--json", "-f")
    cached = plan(*flags, own()).report
    assert (cached["unsplit"]["decode"], "only 3 of 60 may miss" in cached["warnings"][0]) == (1, True)
    assert plan(*flags, own("  engineArgs: [--no-enable-prefix-caching]\n")).report["unsplit"]["decode"] >= 4


def test_fields_that_disagree_with_the_plan_are_warnings(plan, own):
    more = "  autoscaling: {decode: {minReplicas: 4, maxReplicas: 9}, firstToken: 2000ms, tokenGap: 50ms}\n"
    file = own(more + "  engineArgs: [--num-gpu-blocks-override, 200]\n")
    said = plan("--speeds", SPEEDS, *RATE, *STEADY, "-f", file).err
    for part in ("minReplicas is 4, and this load takes 1", "tokenGap stays at 50ms", "the measured cache"):
        assert part in said
    assert "firstToken" not in said


def test_doubts_are_warnings(plan, speeds):
    file = speeds(fit_error=0.5, prefill__longest_prompt=500, decode__largest_batch=1, model="\x1b[2Jother")
    said = plan("org/Another", "--speeds", file, *RATE, *STEADY).err
    for part in ("50% off", "hold only if org/Another", "over twice the longest", "was timed with 1,"):
        assert part in said
    assert "\x1b" not in said


def test_a_faster_trace_takes_more(plan, tmp_path):
    rows = [f"2024-05-10 00:{n // 60:02}:{n % 60:02},2000,30" for n in range(100)]
    (trace := tmp_path / "day.csv").write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    flags = ("--speeds", SPEEDS, "--trace", trace, *STEADY, "--json")
    assert [plan(*flags, "--speed-up", times).report["split"]["prefill"] for times in (1, 12)] == [1, 3]


def test_limits_out_of_reach_give_the_cause_and_no_manifest(plan, capfd):
    with pytest.raises(
        KvbatonError, match=r"no count gives 95%.*Split: all requests get their first token late"
    ):
        plan("--speeds", SPEEDS, *RATE, "--first-token", "100ms", "--token-gap", "1s")
    assert not capfd.readouterr().out
    with pytest.raises(KvbatonError, match="a step is longer"):
        plan("--speeds", SPEEDS, *RATE, "--first-token", "9s", "--token-gap", "5ms", "--json")
    assert json.loads(capfd.readouterr().out)["manifest"] is None


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("--measure", "localhost:1"), "either --measure"),
        (("--save", "saved.json"), "--save goes with --measure"),
        (STEADY, "no load is given"),
        (("--share", 5), "no load is given"),
        (RATE[:2], "needs --input-len and --output-len"),
        ((*RATE, "--trace", "day.csv"), "a trace has its own"),
        ((*RATE, "--speed-up", 2), "is for a trace"),
        ((*RATE, "--request-rate", "nan"), "give a number from"),
        ((*RATE, *STEADY, "--request-rate", 1e5), "plan for a part of the rate"),
        ((*RATE, *STEADY[:2]), "add --token-gap"),
        ((*RATE, *STEADY, "--token-gap", "50"), "with its unit"),
        ((*RATE, *STEADY, "--first-token", "0s"), "above 0"),
        ((*RATE, *STEADY, "--share", "101"), "from 50% to 100%"),
        (("a-model", "-f", "chat.yaml", *RATE), "-f names the model"),
    ],
)
def test_bad_flags_name_their_cause(plan, words, said):
    with pytest.raises(KvbatonError, match=said):
        plan("--speeds", SPEEDS, *words)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_of_the_speeds_is_read_and_written_as_it_was(tmp_path, encoding):
    (file := tmp_path / "speeds.json").write_text(SPEEDS.read_text(), encoding, newline="\r\n")
    assert stored.stored(stored.read(file)) == json.loads(SPEEDS.read_text())


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"version": 2}, "version 2, and this kvbaton reads version 1"),
        ({"format": None}, "not a file of speeds"),
        ({"fit_error": float("inf")}, "fit_error"),
        ({"decode__seats": 0}, r"decode\.seats"),
        ({"decode__seconds__step": -1}, r"decode\.seconds\.step"),
        ({"decode__seconds__step": float("nan")}, r"decode\.seconds\.step"),
        ({"decode__seconds__stpe": 1}, "stpe"),
        ({"decode__seconds__step": 0, "decode__seconds__sequence": 0}, "no speed for answers"),
    ],
)
def test_bad_speeds_name_their_cause(speeds, change, said):
    with pytest.raises(KvbatonError, match=said):
        stored.read(speeds(**change))
