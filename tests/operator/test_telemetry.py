"""How the fields for traces, logs and metrics reach pods."""

import pytest

from kvbaton.errors import KvbatonError
from kvbaton.operator.settings import Settings
from kvbaton.spec.deployment import Spec
from kvbaton.spec.flags import flag_value
from kvbaton.spec.launch import Machine, launch
from tests.operator.world import World

ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
TRACING = {"endpoint": "http://collector:4317", "samplePercent": 5}


def env(world, role):
    (pod,) = world.pods(role)
    return {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}


def test_pods_get_no_variable_for_what_was_not_asked():
    world = World().run(10)
    names = [name for role in ("router", "prefill", "decode") for name in env(world, role)]
    assert [name for name in names if "OTEL" in name or "LOG" in name] == []


def test_every_pod_is_told_the_receiver_and_the_format_and_only_routers_choose_requests():
    world = World(tracing=TRACING, logFormat="json").run(10)
    for role in ("router", "prefill", "decode"):
        told = {ENDPOINT: "http://collector:4317", "KVBATON_LOG_FORMAT": "json"}
        assert told.items() <= env(world, role).items()
    assert env(world, "router")["OTEL_TRACES_SAMPLER_ARG"] == "0.05"


def test_another_share_of_requests_restarts_only_routers():
    world = World(tracing=TRACING).run().watch().set(tracing={"samplePercent": 50}).run()
    assert [name.split("-")[1] for name in world.started] == ["router"]


def test_vllm_is_told_the_receiver_and_to_trace_only_what_the_router_has_chosen():
    def started(settings, **fields):
        spec, machine = Spec(model="a/b", **fields), Machine(1, 1, False, settings)
        found = launch(spec, "decode", host="127.0.0.1", port=8200, machine=machine)
        return flag_value(found.argv, "--otlp-traces-endpoint"), found.env.get("OTEL_TRACES_SAMPLER")

    in_pod = env(World(tracing={"endpoint": "http://a:4318"}).run(10), "decode")
    assert started(in_pod) == ("http://a:4318/v1/traces", "parentbased_always_off")
    assert started({}, tracing=TRACING)[0] == "http://collector:4317"
    assert started({}, tracing=TRACING | {"protocol": "http/protobuf"})[0].endswith(":4317/v1/traces")
    assert started({}) == (None, None)
    with pytest.raises(KvbatonError, match="remove --disable-log-stats from decode's flags"):
        started(in_pod, engineArgs=["--disable_log_stats"])


def test_a_users_own_variable_wins():
    world = World(tracing=TRACING, decode={"env": [{"name": ENDPOINT, "value": "http://mine"}]}).run(10)
    assert env(world, "decode")[ENDPOINT] == "http://mine"


def test_scrapers_are_let_in_to_the_engines_api_ports_only():
    world = World()
    world.settings = Settings(scrapers=(("monitoring", "prometheus"),))
    (policy,) = world.run(10).of_kind("NetworkPolicy")
    (peer,), ports = policy["spec"]["ingress"][-1].values()
    assert peer == {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "prometheus"}},
    }
    engines = [pod["spec"]["containers"][0] for role in ("prefill", "decode") for pod in world.pods(role)]
    assert [each["port"] for each in ports] == [each["ports"][0]["containerPort"] for each in engines]
