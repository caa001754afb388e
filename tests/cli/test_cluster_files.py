"""A file that was written for a cluster, run on this machine."""

import json

import httpx
import pytest

SECRET = {"name": "chat", "key": "key"}


@pytest.fixture
def run(kvbaton, stand_ins, tmp_path):
    def start(name, spec, *flags, **env):
        manifest = {"apiVersion": "kvbaton.io/v1alpha1", "kind": "ModelDeployment", "spec": spec}
        (tmp_path / "chat.json").write_text(json.dumps(manifest))
        return kvbaton(name, "-f", tmp_path / "chat.json", "--port", 0, *flags, **stand_ins.env(), **env)

    return start


def flag(engine, name):
    return engine["argv"][engine["argv"].index(name) + 1]


@pytest.mark.parametrize("name", ["serve", "decode"])
def test_every_field_is_applied_or_explained_or_passed_over(run, stand_ins, model, name):
    from_secret = {"valueFrom": {"secretKeyRef": SECRET}}
    spec = {
        "model": "a/b",
        "weights": {"hostPath": str(model.parent), "subPath": model.name, "tokenSecret": SECRET},
        "env": [{"name": "WHO", "value": "$both"}, {"name": "MINE", **from_secret}],
        "decode": {
            "dataParallel": 2,
            "nodes": 2,
            "env": [
                {"name": "WHO", "value": "decode"},
                {"name": "OMP_NUM_THREADS", "value": "7"},
                {"name": "LACKED", **from_secret},
            ],
        },
        "apiKeySecret": SECRET,
        "network": {"host": True, "interface": "bond9"},
        "image": "example.com/engine:1",
        "resources": {"limits": {"memory": "1Ti"}},
        "router": {"replicas": 3},
    }
    command = run(name, spec, MINE="from the shell", WHO="the shell", HF_TOKEN=None)
    command.expect("^Serving a/b " if name == "serve" else "^Ready for decode")
    decode, *others = stand_ins.started(1)
    assert (flag(decode, "--model"), flag(decode, "--served-model-name")) == (str(model), "a/b")
    assert flag(decode, "--data-parallel-size") == flag(decode, "--data-parallel-size-local") == "2"
    env = decode["env"]
    assert (env["WHO"], env["MINE"], env["OMP_NUM_THREADS"]) == ("decode", "from the shell", "7")
    assert "bond9" not in env.values()
    warnings = ["decode.nodes is 2", "decode runs without LACKED", "set HF_TOKEN"]
    if name == "serve":
        assert others[0]["env"]["WHO"] == "$both"
        warnings.append("the router checks no key")
    assert all(warning in command.err for warning in warnings)
    assert len(command.err.splitlines()) == len(warnings)


def test_split_never_starts_no_prefill_and_absent_weights_come_from_model(run, stand_ins, model):
    spec = {
        "model": str(model),
        "servedName": "chat",
        "weights": {"hostPath": "/absent"},
        "prefill": {"tensorParallel": 2},  # it does not fit, and need not
        "router": {"split": "never"},
    }
    serve = run("serve", spec)
    url = serve.expect(r"^Serving chat at (\S+)")[1]
    assert httpx.post(f"{url}/completions", json={"model": "chat", "prompt": "a"}).is_success
    assert [(each["role"], flag(each, "--model")) for each in stand_ins.started(1)] == [
        ("decode", str(model))
    ]
    assert "the folder /absent is not on this machine" in serve.err


def test_a_draft_and_hidden_states_use_the_folders_that_pods_would_mount(run, stand_ins, model, tmp_path):
    spec = {
        "model": str(model),
        "draftWeights": {"hostPath": str(model.parent), "subPath": model.name},
        "hiddenStates": {"layers": [1], "hostPath": str(tmp_path), "path": "states"},
        "decode": {"engineArgs": ["--speculative-config", '{"method": "eagle", "model": "a/draft"}']},
    }
    run("serve", spec).expect("^Serving ")
    decode, prefill = stand_ins.started(2)
    assert json.loads(flag(decode, "--speculative-config")) == {"method": "eagle", "model": str(model)}
    extra = json.loads(flag(prefill, "--kv-transfer-config"))["kv_connector_extra_config"]
    assert extra["hidden_states_folder"] == str(tmp_path / "states")


def test_a_file_that_asks_for_a_key_opens_no_door_without_one(run, stand_ins, model):
    serve = run("serve", {"model": str(model), "apiKeySecret": SECRET}, "--host", "0.0.0.0")
    assert "open to anyone: set KVBATON_API_KEY" in serve.error()
    assert not stand_ins.started()


def test_the_checks_before_loading_see_the_files_variables(run, tmp_path):
    spec = {"model": "a/b", "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}]}
    env = {"HF_HUB_OFFLINE": None, "HF_HOME": str(tmp_path), "HF_ENDPOINT": "http://127.0.0.1:1"}
    assert "HF_HUB_OFFLINE is set" in run("serve", spec, **env).error()


def test_serve_starts_an_autoscaled_resource_at_its_least_size(run, stand_ins, model):
    autoscaling = {"decode": {"minReplicas": 2, "maxReplicas": 4}, "firstToken": "2s", "tokenGap": "50ms"}
    serve = run("serve", {"model": str(model), "autoscaling": autoscaling})
    serve.warned("autoscaling needs a cluster's operator, so here the engines stay at 1 prefill and 2 decode")
    assert [engine["role"] for engine in stand_ins.started(3)] == ["decode", "decode", "prefill"]
