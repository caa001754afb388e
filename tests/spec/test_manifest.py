import codecs

import pytest
import yaml

from kvbaton.errors import KvbatonError
from kvbaton.spec.manifest import parse_manifest, parse_resource

HEAD = "apiVersion: kvbaton.io/v1alpha1\nkind: ModelDeployment\nmetadata: {name: chat}\n"
CLEAN = (
    HEAD
    + """\
spec:
  model: modèles/small
  accelerator: cpu
  prefill: {replicas: 1, tensorParallel: 3}
  decode: {replicas: 2, tensorParallel: 1, kvCache: auto}
  kvTransfer: {codec: none, transport: tcp}
  router: {split: never}
  engineArgs: [--max-model-len, "4096"]
"""
)
SECRET = "apiVersion: v1\nkind: Secret\nmetadata: {name: token}\n"


def spec_with(lines):
    return parse_manifest(f"{HEAD}spec:\n  model: a/b\n{lines}\n".encode())


def test_every_field_is_read():
    spec = parse_manifest(CLEAN.encode())
    assert spec.model == "modèles/small"
    assert (spec.prefill.replicas, spec.prefill.tensor_parallel) == (1, 3)
    assert (spec.decode.replicas, spec.decode.tensor_parallel) == (2, 1)
    assert (spec.kv_transfer.codec, spec.kv_transfer.transport, spec.router.split) == ("none", "tcp", "never")
    assert spec.engine_args == ("--max-model-len", "4096")


def test_the_model_alone_gives_one_pair_with_c8():
    spec = spec_with("")
    assert (spec.prefill.replicas, spec.decode.replicas) == (1, 1)
    assert (spec.kv_transfer.codec, spec.kv_transfer.transport, spec.router.split) == ("c8", "auto", "always")


MESSY = {
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "utf-16-le": codecs.BOM_UTF16_LE + CLEAN.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "comments": ("# chat\n" + CLEAN.replace("\n", "  # why\n\n")).encode(),
    "empty documents": f"---\n# nothing\n---\n{CLEAN}---\n".encode(),
    "other kinds": f"{SECRET}---\n{CLEAN}---\n{SECRET}---\n- a list\n".encode(),
    "unquoted numbers": CLEAN.replace('"4096"', "4096").encode(),
    "from a cluster": (CLEAN + "status: {observedGeneration: 2}\n").encode(),
}


@pytest.mark.parametrize("form", MESSY)
def test_a_messy_file_reads_like_a_clean_one(form):
    assert parse_manifest(MESSY[form]) == parse_manifest(CLEAN.encode())


def test_unquoted_engine_args_reach_vllm_as_typed():
    typed = ["--revision", "1.10", "0123", "1_000", "1:30", "no", "true", "2026-01-02", "1e9", "-1"]
    assert list(spec_with(f"  engineArgs: [{', '.join(typed)}]").engine_args) == typed


def test_free_form_parts_hold_what_kubectl_would_send():
    spec = spec_with(
        "  podTemplate: {spec: {hostIPC: yes, nice: &n 0x10, mode: 0440, a: '1', b: 2026-01-02, c: null}}\n"
        "  env: [{name: A, value: *n}, {name: B, valueFrom: {secretKeyRef: {optional: true}}}]"
    )
    expected = {"hostIPC": True, "nice": 16, "mode": 288, "a": "1", "b": "2026-01-02", "c": None}
    assert yaml.safe_load(yaml.safe_dump(spec.pod_template)) == {"spec": expected}
    assert (spec.env[0].value, spec.env[1].value_from) == ("0x10", {"secretKeyRef": {"optional": True}})


@pytest.mark.parametrize(
    ("metadata", "message"),
    [("{}", "metadata.name is required"), ("{name: Chat}", "metadata.name: 'Chat' is no Kubernetes name")],
)
def test_only_a_cluster_needs_a_name(metadata, message):
    data = CLEAN.replace("{name: chat}", metadata).encode()
    assert parse_manifest(data) == parse_resource(CLEAN.encode()).spec
    with pytest.raises(KvbatonError, match=message):
        parse_resource(data)


def test_a_section_left_empty_takes_its_defaults():
    assert spec_with("  prefill:\n    # replicas: 2\n  engineArgs:") == spec_with("")


def test_one_role_can_be_merged_from_the_other():
    spec = spec_with("  prefill: &both {replicas: 2, tensorParallel: 3}\n  decode: {<<: *both, replicas: 4}")
    assert (spec.decode.replicas, spec.decode.tensor_parallel) == (4, 3)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("  prefil: {}", "spec.prefil is not a field: did you mean prefill?"),
        ("  prefil:", "did you mean prefill?"),
        (
            "  decode: {tensor_parallel: 2}",
            "spec.decode.tensor_parallel is not a field: did you mean tensorPar",
        ),
        ("  codec: none", "did you mean spec.kvTransfer.codec?"),
        ("replicas: 2", "did you mean spec.prefill.replicas or spec.decode.replicas or"),
        ("  router: {zzz: 1}", "use one of split"),
        ("  decode: {replicas: 0}", "spec.decode.replicas is '0': it must be greater than or equal to 1"),
        ("  decode: {replicas: 1.5}", "it must be a whole number"),
        ("  decode: {replicas: true}", "it must be a whole number"),
        ("  decode: 2", "spec.decode is '2': it must be a set of fields"),
        ("  decode: {kvCache: fp8}", "it must be 'auto' or 'c8'"),
        ("  kvTransfer: {codec: fp8}", "it must be 'c8', 'none' or 'auto'"),
        ("  accelerator: tpu", "it must be 'ascend', 'cuda' or 'cpu'"),
        ("  engineArgs: --seed 1", "it must be a list"),
        ("  engineArgs: [--seed 1]", "make the flag and its value two items"),
        ("  engineArgs: [seed, 1]", "'seed' follows no flag"),
        ("  engineArgs: [--hf-overrides, {a: 1}]", "spec.engineArgs[1] is a set of fields: it must be text"),
        ("  decode: {engineArgs: [-tp, 2]}", "spec.decode.engineArgs: vLLM's -tp cannot be set here"),
        ("  env: [{name: A}, {name: B, vaule: c}]", "spec.env[1].vaule is not a field: did you mean value?"),
        ("  env: [{name: A, key: c}]", "spec.env[0].key is not a field: use one of name, value, valueFrom"),
        ("  env: [A=b]", "spec.env[0] is 'A=b': it must be a set of fields"),
        ("  env: {A: b}", "it must be a list, such as [{name: OMP_NUM_THREADS, value: 4}]"),
        ("  apiKeySecret: {name: a, keys: b}", "did you mean key?"),
        ("  hostPath: /a", "or spec.weights.hostPath or spec.draftWeights.hostPath"),
        ("  decode.replicas: 2", "spec.decode.replicas is not a field: nest fields"),
        ("  network: {host: maybe}", "it must be true or false"),
        (f"  image: {'a' * 1025}", "spec.image has more than 1,024 characters"),
        ("  podTemplate: {spec: {a: !!binary YQ==}}", "line 6"),
        ("  model: c/d", "model is set on line 5 and on line 6"),
        ("\tprefill: {}", r"line 6 ('\tprefill: {}') is not valid YAML"),
        ("  prefill: [", "line 7 ('') is not valid YAML"),
        ("  prefill: !custom {}", "line 6 ('  prefill: !custom {}') is not valid YAML"),
    ],
)
def test_a_bad_field_is_named_with_its_cure(lines, message):
    with pytest.raises(KvbatonError) as caught:
        spec_with(lines)
    assert message in str(caught.value)


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
UNREADABLE = {
    "empty": (b"", "found no resource"),
    "another kind": (SECRET.encode(), "found only 'Secret'"),
    "two of ours": (f"{CLEAN}---\n{CLEAN}".encode(), "lines 1 and 13 each start a ModelDeployment"),
    "misspelled model": (f"{HEAD}spec: {{modle: a/b}}".encode(), "did you mean model?"),
    "no model": (f"{HEAD}spec: {{}}".encode(), "spec.model is required"),
    "another version": (CLEAN.replace("v1alpha1", "v9").encode(), "must be 'kvbaton.io/v1alpha1'"),
    "no-break space": (CLEAN.replace(": ", ":\xa0", 1).encode(), r"line 1 ('apiVersion:\xa0kvbaton"),
    "latin-1": (CLEAN.encode("latin-1"), "save it as UTF-8"),
    "huge": (b"#" * (2**20 + 1), "larger than 1 MiB"),
    "deep": (b"[" * 100 + b"]" * 100, "more than 64 levels"),
    "deeper than the stack": (b"- " * 5000, "more than 64 levels"),
    "holds itself": (b"&a [*a]", "more than 64 levels"),
    "aliases of aliases": (ALIASES.encode(), "more than 100,000 values"),
}


@pytest.mark.parametrize("form", UNREADABLE)
def test_a_file_that_cannot_be_read_names_the_cause(form):
    data, message = UNREADABLE[form]
    with pytest.raises(KvbatonError) as caught:
        parse_manifest(data)
    assert message in str(caught.value)
