"""Real Helm, pods and vLLM. The tests that share `chat` leave it settled for the next."""

import subprocess
import time

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvbaton.operator.settings import default_images
from tests import models
from tests.cluster.installed import Resource, example, install, installed
from tests.cluster.load import no_request_fails, stream

pytestmark = pytest.mark.cluster

MODEL = "tiny"
KEY = {"Authorization": "Bearer sesame"}
PROMPT = list(range(1000, 1300))
SMALL = ["--max-model-len=2048", "--kv-cache-memory-bytes=67108864", "--dtype=float32"]


@pytest.fixture(scope="module", autouse=True)
def release(helm, kubectl):
    with installed(helm, kubectl):
        yield


def tiny_spec(tiny, **fields):
    weights = {"hostPath": tiny("six-heads")}
    # So that as many engines as the memory holds can be placed on two cores.
    resources = {"requests": {"cpu": "100m"}, "limits": {"cpu": 1}}
    return {
        "model": MODEL,
        "accelerator": "cpu",
        "weights": weights,
        "resources": resources,
        "engineArgs": SMALL,
    } | fields


def client(resource, **options):
    return httpx.Client(base_url=resource.url, timeout=120, trust_env=False, **options)


def counted(url, name, **labels):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    assert samples, name
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def received(resource, **options):
    """Prompt tokens that decode engines took from another engine, by vLLM's own count."""
    with client(resource, **options) as http:
        workers = http.get("/fleet").json()["workers"]
    decodes = [
        worker["url"] for worker in workers if worker["role"] == "decode" and worker["state"] == "ready"
    ]
    return sum(counted(url, "vllm:external_prefix_cache_hits_total") for url in decodes)


def all_were_split(resource):
    routers = [f"http://{pod['status']['podIP']}:8000" for pod in resource.pods("router")]
    return not any(counted(url, "kvbaton_router_fallbacks_total") for url in routers)


@pytest.fixture(scope="class")
def chat(kubectl, tiny):
    kubectl("create", "namespace", "fleet")
    resource = Resource(kubectl, "fleet").apply(tiny_spec(tiny, router={"replicas": 2}))
    yield resource.settles()
    resource.delete()
    kubectl("delete", "namespace", "fleet", "--wait=false")


class TestOneFleet:
    def test_it_chats_through_the_service_with_the_cache_handed_over(self, chat):
        before = received(chat)
        question = {"model": MODEL, "messages": [{"role": "user", "content": "Hello " * 50}], "max_tokens": 8}
        with client(chat) as http:
            usage = http.post("/v1/chat/completions", json=question).raise_for_status().json()["usage"]
        assert received(chat) - before == usage["prompt_tokens"] - 1
        transfer = chat.status["transfer"]
        assert (transfer["verdict"], transfer["transport"], transfer["codec"]) == ("pass", "tcp", "c8")
        assert 0 < transfer["wireBytes"] < transfer["rawBytes"]
        assert 0 < transfer["codecError"] < 0.02
        assert transfer["bytesPerSecond"] > 0
        assert {"StartingEngines", "ProbePassed", "Serving", "Complete"} <= dict(chat.events()).keys()

    def test_port_forward_reaches_it(self, chat):
        command = ["kubectl", "port-forward", "--namespace", chat.namespace, "service/chat", ":8000"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forward:
            try:
                address = forward.stdout.readline().split()[2]
                with httpx.Client(base_url=f"http://{address}", timeout=120, trust_env=False) as http:
                    stream(http, MODEL, PROMPT)
            finally:
                forward.terminate()

    def test_a_rollout_of_one_role_loses_no_request(self, chat):
        prefill, decode = chat.runs("prefill"), chat.runs("decode")
        with no_request_fails(chat.url, MODEL, "a rollout of decode"):
            chat.patch(decode={"engineArgs": ["--seed=1"]}).settles()
        assert chat.runs("prefill") == prefill
        assert not chat.runs("decode") & decode
        assert all_were_split(chat)

    @pytest.mark.slow
    def test_a_change_to_auto_probes_both_codecs_and_restarts_no_engine(self, chat):
        before = chat.runs("prefill"), chat.runs("decode")
        with no_request_fails(chat.url, MODEL, "a change of the routers' settings"):
            chat.patch(router={"split": "auto"}, kvTransfer={"codec": "auto"}).settles()
            assert "as none and c8 over tcp" in chat.condition("TransferVerified")["message"]
            chat.patch(router={"split": "always"}, kvTransfer={"codec": "c8"}).settles()
        assert (chat.runs("prefill"), chat.runs("decode")) == before
        assert all_were_split(chat)

    @pytest.mark.slow
    def test_a_rollout_of_both_roles_outlives_the_operator(self, chat, kubectl):
        def kill_operator():
            kubectl("delete", "pods", "--all", "--namespace", "kvbaton", "--grace-period=0", "--force")

        before = chat.runs("prefill") | chat.runs("decode")
        with no_request_fails(chat.url, MODEL, "a rollout of both roles, with two restarts of the operator"):
            chat.patch(engineArgs=[*SMALL, "--max-num-seqs=16"], decode={"replicas": 2})
            chat.reaches("TransferVerified", "WaitingForEngines")
            kill_operator()
            chat.reaches("TransferVerified", "ProbePassed")
            kill_operator()
            chat.settles().patch(decode={"replicas": 1}).settles()
        assert not (chat.runs("prefill") | chat.runs("decode")) & before
        assert len(chat.get("controllerrevisions", "--selector", "kvbaton.io/admitted")) == 2
        assert all_were_split(chat)

    @pytest.mark.slow
    def test_scaling_each_role_loses_no_request_and_restarts_nothing(self, chat):
        before = chat.runs("prefill"), chat.runs("decode")
        with no_request_fails(chat.url, MODEL, "scaling up and down"):
            chat.kubectl("scale", "modeldeployment/chat", "--replicas=2")
            chat.patch(prefill={"replicas": 2}, router={"replicas": 3}).settles()
            assert [chat.status[role]["summary"] for role in ("prefill", "decode")] == ["2/2", "2/2"]
            time.sleep(10)
            chat.kubectl("scale", "modeldeployment/chat", "--replicas=1")
            chat.patch(prefill={"replicas": 1}, router={"replicas": 2}).settles()
        assert (chat.runs("prefill"), chat.runs("decode")) == before
        assert all_were_split(chat)

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("change", "condition", "reason", "cause"),
        [
            ({"tensorParallel": 5}, "DecodeReady", "Crashed", "heads"),
            ({"engineArgs": ["--max-num-seqs=many"]}, "DecodeReady", "Crashed", "--max-num-seqs"),
            (
                {"engineArgs": ['--hf-overrides={"rms_norm_eps": 0.5}']},
                "TransferVerified",
                "ProbeFailed",
                "differs",
            ),
        ],
        ids=["heads", "flag", "probe"],
    )
    def test_a_broken_revision_loses_no_request_and_is_explained(
        self, chat, change, condition, reason, cause
    ):
        before, good = chat.runs("decode"), chat.get("modeldeployment", "chat")["spec"]["decode"]
        with no_request_fails(chat.url, MODEL, f"a broken revision ({reason})"):
            message = chat.patch(decode=change).reaches(condition, reason)
            print(message)
            assert cause in message
            assert chat.condition("Ready")["status"] == "True"
            assert chat.condition("RolledOut")["status"] == "False"
            time.sleep(10)
            chat.patch(decode={name: good.get(name) for name in change}).settles()
        assert chat.runs("decode") == before
        assert all_were_split(chat)

    @pytest.mark.slow
    def test_new_default_images_lose_no_request_and_restart_no_engine(self, chat, helm, retag):
        for image in map(default_images().get, ("control", "cpu")):
            retag(image, f"{image.rpartition(':')[0]}:next")
        before = chat.runs("prefill"), chat.runs("decode")
        with no_request_fails(chat.url, MODEL, "helm upgrade"):
            install(helm, "--set", "images.tag=next")

            def upgraded():
                return all(
                    pod["spec"]["containers"][0]["image"].endswith(":next") for pod in chat.pods("router")
                )

            chat.until(upgraded, "only new routers are left", 300)
            chat.settles()
        assert (chat.runs("prefill"), chat.runs("decode")) == before

    @pytest.mark.slow
    def test_recreate_goes_back_from_a_revision_that_fails(self, chat):
        before, revision = chat.runs("decode"), chat.status["decode"]["revision"]
        chat.patch(decode={"strategy": "Recreate", "tensorParallel": 5})
        assert "heads" in chat.reaches("RolledOut", "RolledBack")
        chat.reaches("Ready", "Serving")
        (pod,) = chat.pods("decode")
        assert pod["metadata"]["labels"]["kvbaton.io/revision"] == revision
        assert chat.runs("decode") != before
        with client(chat) as http:
            stream(http, MODEL, PROMPT)

    @pytest.mark.slow
    @pytest.mark.parametrize("role", ["decode", "prefill"])
    def test_a_killed_pod_loses_no_request(self, chat, role):
        """Last, since the other role serves alone meanwhile, which `all_were_split` would count."""
        (pod,) = chat.pods(role)
        with no_request_fails(chat.url, MODEL, f"a killed {role} pod"):
            time.sleep(3)
            chat.kubectl("delete", "pod", pod["metadata"]["name"], "--grace-period=1")
            chat.until(lambda: chat.condition("Ready")["status"] == "False", "the loss is noticed")
            chat.reaches("Ready", "Serving")
            before = received(chat)
            chat.until(lambda: received(chat) > before, "hand-overs go on")


@pytest.fixture
def resource(kubectl, namespace):
    resource = Resource(kubectl, namespace)
    yield resource
    resource.delete()


@pytest.mark.slow
def test_the_example_answers_a_question(resource):
    spec = example("cpu")["spec"]
    resource.kubectl("create", "secret", "generic", "door", "--from-literal=key=sesame")
    resource.apply(spec | {"apiKeySecret": {"name": "door", "key": "key"}})
    resource.kubectl("wait", "modeldeployment/chat", "--for=condition=Ready", "--timeout=15m")
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    question = {"model": spec["model"], "messages": messages, "max_tokens": 16, "temperature": 0}
    before = received(resource, headers=KEY)
    with client(resource) as http:
        assert http.post("/v1/chat/completions", json=question).status_code == 401
        answer = http.post("/v1/chat/completions", json=question, headers=KEY).raise_for_status().json()
    assert "Paris" in answer["choices"][0]["message"]["content"]
    assert received(resource, headers=KEY) - before == answer["usage"]["prompt_tokens"] - 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"decode": {"nodes": 2, "dataParallel": 2}},
        {"decode": {"nodes": 2, "tensorParallel": 2, "executor": "ray"}},
        {"prefill": {"nodes": 2, "tensorParallel": 2}},
    ],
    ids=["data-parallel", "ray", "native"],
)
def test_an_engine_across_two_pods_gives_the_same_tokens_and_recovers_as_one(resource, tiny, layout):
    role = next(iter(layout))
    resource.apply(tiny_spec(tiny, kvTransfer={"codec": "none"}, **layout)).settles()

    def answers_as_one_process_does(start):
        before, prompts = received(resource), [list(range(start + i, start + i + 300)) for i in range(4)]
        with client(resource) as http:
            for prompt in prompts:  # more than one, so that each data-parallel rank has its turn
                tokens = stream(http, MODEL, prompt, 16)
                assert tokens == models.logprobs(tiny("six-heads"), prompt, tokens).argmax(-1).tolist()
        assert received(resource) - before == 4 * 299

    answers_as_one_process_does(1000)
    leader, follower = (pod["metadata"]["name"] for pod in resource.pods(role))
    resource.kubectl("delete", "pod", follower, "--grace-period=1")
    resource.until(lambda: resource.condition("Ready")["status"] == "False", "the loss is noticed")
    resource.reaches("Ready", "Serving")
    assert resource.get("pod", leader)["status"]["containerStatuses"][0]["restartCount"] >= 1
    answers_as_one_process_does(2000)


@pytest.mark.slow
def test_the_way_from_upstream_to_our_connector_and_back_loses_no_request(resource, tiny):
    def hands_over_by(connector):
        assert resource.status["transfer"]["codec"] == {"upstream": "none", "kvbaton": "c8"}[connector]
        with client(resource) as http:
            urls = {worker["role"]: worker["url"] for worker in http.get("/fleet").json()["workers"]}
        before = received(resource)
        resource.until(
            lambda: received(resource) >= before + 2000, f"ten more hand-overs by {connector}", 300
        )
        if connector == "upstream":
            assert all(counted(url, "kvbaton_upstream_connector") for url in urls.values())
        else:
            assert counted(urls["decode"], "kvbaton_handovers_total", outcome="done") >= 10
        print(f"{connector}: decode has received {received(resource):.0f} tokens")

    resource.apply(tiny_spec(tiny, kvTransfer={"connector": "upstream"})).settles()
    with no_request_fails(resource.url, MODEL, "from upstream to kvbaton and back"):
        hands_over_by("upstream")
        for connector in ("kvbaton", "upstream"):
            resource.patch(kvTransfer={"connector": connector}).settles()
            hands_over_by(connector)
    assert all_were_split(resource)


@pytest.mark.slow
def test_engines_share_a_nodes_network(resource, tiny):
    resource.apply(tiny_spec(tiny, network={"host": True})).settles()
    pods = resource.pods("prefill") + resource.pods("decode")
    assert {pod["status"]["podIP"] for pod in pods} == {pods[0]["status"]["hostIP"]}
    before = received(resource)
    with client(resource) as http:
        stream(http, MODEL, PROMPT)
    assert received(resource) - before == len(PROMPT) - 1
