"""The images, as built by `harness.sh up`, and worker images built here on a stand-in for vllm-ascend.

Nothing in the cluster has a network, so every build here is an offline one.
"""

import json
import os
import subprocess
import urllib.request
from pathlib import Path

import pytest

from kvbaton.operator.settings import default_images

pytestmark = pytest.mark.cluster

ROOT = Path(__file__).parents[2]
IMAGES = default_images()

# With vllm-ascend's layout. Its packages are empty, and older than any that kvbaton would choose.
STAND_IN = r"""
FROM localhost/test-python
COPY packages/ /opt/venv/lib/python3.11/site-packages/
COPY set_env.sh /usr/local/Ascend/ascend-toolkit/
COPY bashrc /root/.bashrc
RUN pip install --no-index --find-links /wheels packaging && \
    for name in libibverbs.so.1 libnuma.so.1 libcurl.so.4 libjemalloc.so.2; do \
        cp /usr/lib/*/libz.so.1 /usr/lib/$name; done
"""
SET_ENV = """
echo "CANN's own chatter"
export ASCEND_HOME_PATH=/cann ARGUMENTS_SEEN=$# LD_LIBRARY_PATH=/cann/lib64:$LD_LIBRARY_PATH
"""
BASHRC = """
[ -z "$PS1" ] && return
export LD_PRELOAD=/usr/lib/libjemalloc.so.2:
export LD_LIBRARY_PATH=:/usr/local/lib
"""
# Distribution: (module, version).
OWN = {
    "torch": ("torch", "2.10.0+cpu"),
    "vllm": ("vllm", "0.27.1+empty"),
    "triton_ascend": ("triton", "3.2.2"),
    "mooncake_transfer_engine_npu": ("mooncake", "0.3.11.post1"),
    "ray": ("ray", "2.48.0"),
    "numba": ("numba", "0.61.2"),
    "pyzmq": ("zmq", "24.0.0"),
    "certifi": ("certifi", "2024.7.4"),  # which a package that kvbaton adds depends on
    "httptools": ("httptools", "0.5.0"),  # too old for kvbaton, but its vLLM allows no other
}
TOO_OLD = {"typer": ("typer", "0.9.0")}

LIST_PACKAGES = (
    "import json, importlib.metadata as m; print(json.dumps({d.name: d.version for d in m.distributions()}))"
)


def run(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheels(cluster):
    if "KVBATON_TEST_CACHE" not in os.environ:
        pytest.skip("the images' store is unknown: run the tests with `tests/cluster/harness.sh exec`")
    return Path(os.environ["KVBATON_TEST_CACHE"], "wheels/control")


@pytest.fixture
def build(wheels, tmp_path):
    def build(kind, base):
        """Builds and saves localhost/kvbaton[-KIND]:offline. The result is that of the script."""
        (tmp_path / kind).symlink_to(wheels)
        options = ["--builder", "buildah", "--tag", "offline", "--wheels", tmp_path, "--save", tmp_path]
        command = [ROOT / "scripts/images.sh", *options, "--base", f"{kind}={base}", kind]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    return build


@pytest.fixture
def start_pod(kubectl, namespace):
    def start(name, image, *, volumes=(), **container):
        spec = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "volumes": volumes}
        spec["containers"] = [{"name": "main", "image": image, **container}]
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        kubectl("--namespace", namespace, "create", "--filename=-", input=json.dumps(pod))

    return start


@pytest.fixture
def output_of(start_pod, kubectl, namespace):
    def output_of(name, image, **settings):
        start_pod(name, image, **settings)
        ended = "--for=jsonpath={.status.containerStatuses[0].state.terminated.reason}"
        kubectl("--namespace", namespace, "wait", f"pod/{name}", ended, "--timeout=120s")
        return kubectl("--namespace", namespace, "logs", name)

    return output_of


@pytest.fixture
def stand_in(wheels, tmp_path):
    context = tmp_path / "stand-in"
    for name, (module, version) in (OWN | TOO_OLD).items():
        record = context / f"packages/{name}-{version}.dist-info"
        record.mkdir(parents=True)
        needs = "Requires-Dist: httptools<0.6\n" if name == "vllm" else ""
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
        (record / "RECORD").write_text(f"{module}.py,,\n{record.name}/METADATA,,\n{record.name}/RECORD,,\n")
        (context / f"packages/{module}.py").touch()
    for name, text in {"Containerfile": STAND_IN, "set_env.sh": SET_ENV, "bashrc": BASHRC}.items():
        (context / name).write_text(text)
    run("buildah", "build", "--layers", "--volume", f"{wheels}:/wheels:ro", "--tag=test-ascend", context)
    return "localhost/test-ascend"


def test_the_control_image_has_the_base_install_alone_and_is_not_root(output_of):
    locked = {"runAsNonRoot": True, "readOnlyRootFilesystem": True}
    assert "operator" in output_of("help", IMAGES["control"], args=["--help"], securityContext=locked)
    has = json.loads(output_of("list", IMAGES["control"], command=["python3", "-c", LIST_PACKAGES]))
    assert {"kvbaton", "kopf", "kubernetes"} <= has.keys()
    assert not {"torch", "numpy", "ray", "hatchling"} & has.keys()
    assert IMAGES["control"].endswith(f":{has['kvbaton']}")


def test_the_cpu_image_starts_with_compiled_kernels_as_any_user(output_of):
    check = (
        "import pathlib; from kvbaton.kernels.cpu.compiled import load; stats = load().stats;"
        "pathlib.Path(stats.cache_path, 'new').touch(); print(len(stats.cache_hits), len(stats.cache_misses))"
    )
    settings = {"command": ["python3", "-c", check], "securityContext": {"runAsUser": 1234}}
    assert output_of("kernels", IMAGES["cpu"], **settings).splitlines()[-1] == "1 0"


@pytest.mark.slow
def test_a_plain_pod_runs_real_vllm(start_pod, kubectl, namespace, tiny):
    start_pod(
        "decode",
        IMAGES["cpu"],
        args=["decode", "/models", "--host", "$(IP)", "--port", "8200", "--", "--max-model-len", "512"],
        env=[
            {"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            {"name": "KVBATON_SECRET", "value": "a-secret-for-this-test"},
        ],
        readinessProbe={"httpGet": {"path": "/health", "port": 8200}, "periodSeconds": 1},
        volumeMounts=[{"name": "model", "mountPath": "/models"}],
        volumes=[{"name": "model", "hostPath": {"path": tiny("two-heads")}}],
    )
    own = ("--namespace", namespace)
    waited = kubectl(*own, "wait", "pod/decode", "--for=condition=Ready", "--timeout=300s", check=False)
    assert "condition met" in waited, kubectl(*own, "logs", "decode")
    address = kubectl(*own, "get", "pod/decode", "--output=jsonpath={.status.podIP}")
    body = json.dumps({"prompt": "Once upon a time", "max_tokens": 4, "ignore_eos": True}).encode()
    url = f"http://{address}:8200/v1/completions"
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=60) as reply:
        assert json.load(reply)["usage"]["completion_tokens"] == 4


@pytest.mark.slow
def test_the_control_image_builds_from_saved_wheels(build):
    built = build("control", "localhost/test-python")
    assert built.returncode == 0, built.stdout
    assert built.stdout.endswith("Built localhost/kvbaton:offline\n")


@pytest.mark.slow
def test_a_worker_keeps_its_bases_packages_and_loads_its_environment(
    build, stand_in, output_of, cluster, tmp_path, monkeypatch
):
    built = build("ascend-a2", stand_in)
    assert built.returncode == 0, built.stdout
    monkeypatch.setenv("CLUSTER_DIR", str(cluster))
    run(ROOT / "tests/cluster/cluster.sh", "load", tmp_path / "ascend-a2.tar")
    image = "localhost/kvbaton-ascend-a2:offline"

    has = json.loads(output_of("list", image, command=["python3", "-c", LIST_PACKAGES]))
    assert {name: has[name] for name in OWN} == {name: version for name, (_, version) in OWN.items()}
    assert has["typer"] != TOO_OLD["typer"][1]
    assert {"kvbaton", "aiohttp"} <= has.keys()
    assert not {"kopf", "kubernetes"} & has.keys()

    # In kvbaton's place, a program that tells how it was started.
    reporter = tmp_path / "reporter"
    reporter.write_text(
        "#!/usr/bin/env python3\nimport json, os, sys\n"
        "print(json.dumps([os.getpid(), sys.argv[1:], dict(os.environ)]))"
    )
    reporter.chmod(0o755)
    args = ["decode", "a model; echo `id` *"]
    output = output_of(
        "start",
        image,
        args=args,
        env=[{"name": "LD_LIBRARY_PATH", "value": "/driver/lib64"}],
        volumeMounts=[{"name": "reporter", "mountPath": "/opt/venv/bin/kvbaton"}],
        volumes=[{"name": "reporter", "hostPath": {"path": str(reporter)}}],
    )
    process, seen, env = json.loads(next(line for line in output.splitlines() if line.startswith("[")))
    assert (process, seen) == (1, args)
    assert (env["ASCEND_HOME_PATH"], env["ARGUMENTS_SEEN"]) == ("/cann", "0")
    assert "libjemalloc" in env["LD_PRELOAD"]
    assert {"/cann/lib64", "/usr/local/lib", "/driver/lib64"} <= set(env["LD_LIBRARY_PATH"].split(":"))


@pytest.mark.slow
def test_a_base_without_vllm_is_refused(build):
    built = build("cuda", "localhost/test-python")
    assert built.returncode == 1
    assert "the base of the cuda image has no torch and no vllm" in built.stdout
