"""The scripts that build images, with no builder. tests/cluster has real builds."""

import json
import os
import runpy
import subprocess
import sys
import tomllib
from itertools import pairwise
from pathlib import Path

import pytest

from kvbaton.cli.installation import SYSTEM_LIBRARIES
from kvbaton.operator.settings import default_images

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

RECORDER = """#!{python}
import json, sys
secrets = [open(word.partition("src=")[2]).read() for word in sys.argv if word.startswith("id=pip,")]
print(json.dumps([sys.argv[1:], secrets]), file=open({log!r}, "a"))
"""


@pytest.fixture
def images(tmp_path):
    """Runs the script with a `docker` that only records. Gives the result, and each call with its secrets."""
    log, docker = tmp_path / "calls", tmp_path / "docker"
    log.touch()
    docker.write_text(RECORDER.format(python=sys.executable, log=str(log)))
    docker.chmod(0o755)

    def images(*args, **env):
        env = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "PIP_TRUSTED_HOST": "", **env}
        env.setdefault("PIP_INDEX_URL", "")
        command = [ROOT / "scripts/images.sh", "--builder", "docker", *args]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        return done, [json.loads(line) for line in log.read_text().splitlines()]

    return images


def after(flag, words):
    return [value for name, value in pairwise(words) if name == flag]


def test_the_default_tags_are_those_that_the_operator_uses(images):
    _, calls = images(*default_images())
    assert [after("--tag", words)[0] for words, _ in calls] == list(default_images().values())


def test_it_builds_on_the_given_base_and_pushes_under_the_given_name(images):
    options = (
        "--registry example.com/team/ --tag next --base cuda=own/vllm:1 --push cuda -- --platform linux/arm64"
    )
    _, [(build, _), (push, _)] = images(*options.split())
    assert after("--build-arg", build) == ["BASE=own/vllm:1", "KIND=cuda"]
    assert after("--platform", build) == ["linux/arm64"]
    assert push == ["push", "example.com/team/kvbaton-cuda:next"]


def test_an_indexs_password_is_a_secret_and_no_argument(images):
    index = "https://user:hunter2@example.com/simple"
    done, [(build, secrets)] = images("control", PIP_INDEX_URL=index)
    assert secrets == [f"PIP_INDEX_URL={index}\n"]
    assert "hunter2" not in " ".join(build) + done.stdout + done.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("rocm", "'rocm' is no kind of image: use one of control cpu"),
        ("--base own/vllm:1", "write it as KIND=IMAGE"),
        ("--base gpu=own/vllm:1", "'gpu' is no kind"),
        ("--tag --push", "--tag needs a value"),
        ("--push", "add --registry"),
        ("--no-cache", "put the builder's own flags after --"),
        ("--wheels absent", "fill it with --save-wheels absent control"),
        ("--save-wheels here --save there", "builds no image"),
        ("--builder kaniko", "use buildah, podman or docker"),
    ],
)
def test_bad_input_is_refused_before_any_build(images, args, message):
    done, calls = images(*args.split())
    assert (done.returncode, calls) == (1, [])
    assert message in done.stderr


@pytest.mark.parametrize(
    ("kind", "cuda", "build"),
    [
        ("cpu", None, "-non-cuda"),
        ("ascend-a3", None, "-npu"),
        ("cuda", "12.9", ""),
        ("cuda", "13.0", "-cuda13"),
    ],
)
def test_a_base_without_mooncake_gets_the_build_for_its_accelerator(tmp_path, monkeypatch, kind, cuda, build):
    (tmp_path / "torch-2.13.0.dist-info").mkdir()
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text(f"cuda = {cuda!r}")
    wanted = runpy.run_path(str(ROOT / "scripts/image/worker.py"))["wanted"]
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        patch.setitem(sys.modules, "mooncake", None)
        missing, _ = wanted(PROJECT, kind, {"ray": "2.48.0", "numba": "0.61.2"})
    names = {requirement.partition("==")[0].partition(">")[0] for requirement in missing}
    assert {f"mooncake-transfer-engine{build}", "pyzmq"} <= names
    assert not {"ray", "numba", "kopf", "kubernetes"} & names


def test_images_get_the_libraries_that_an_engine_checks_for():
    listing = "import install; print(*install.LIBRARIES)"
    names = subprocess.check_output([sys.executable, "-Bc", listing], cwd=ROOT / "scripts/image", text=True)
    assert names.split() == list(SYSTEM_LIBRARIES)


def test_workers_start_without_the_libraries_that_their_images_leave_out():
    absent = runpy.run_path(str(ROOT / "scripts/image/worker.py"))["CONTROL_ONLY"]
    start = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); from kvbaton.cli.main import main; main()"
    )
    assert "--tp" in subprocess.check_output([sys.executable, "-c", start, "decode", "--help"], text=True)
