"""Tests on a real Kubernetes. They run under `cluster.sh exec`, and so reach pods and Services directly."""

import os
import subprocess
import uuid
from pathlib import Path

import pytest

OUTSIDE = "not inside the test cluster: run `make test-cluster`, or `tests/cluster/cluster.sh exec pytest`"


def _first_process(state):
    return int((state / "init").read_text().split()[0])


def _own_cluster():
    """The state folder of the cluster whose network this process is in, if KUBECONFIG is that cluster's.

    That network has no way out, so no setting of the user's can lead a test to another cluster.
    """
    config = Path(os.environ.get("KUBECONFIG", ""))
    try:
        first_process = _first_process(config.parent)
        inside = Path("/proc/self/ns/net").samefile(f"/proc/{first_process}/ns/net")
        isolated = b"cluster.sh\0boot\0" in Path(f"/proc/{first_process}/cmdline").read_bytes()
    except (OSError, ValueError, IndexError):
        return None
    return config.parent if inside and isolated and config.name == "kubeconfig" else None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("cluster") and not _own_cluster():
        pytest.skip(OUTSIDE)


@pytest.fixture(scope="session")
def cluster():
    """The cluster's state folder, with `logs/` in it."""
    return _own_cluster() or pytest.skip(OUTSIDE)


def _program(name):
    def run(*args, input=None, check=True):
        """What it printed. With `check=False`, a failure gives its error text too, in place of raising."""
        command = [name, *map(str, args)]
        done = subprocess.run(command, input=input or "", capture_output=True, text=True)
        if done.returncode == 0:
            return done.stdout
        if check:
            pytest.fail(f"{' '.join(command)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout + done.stderr

    return run


@pytest.fixture(scope="session")
def kubectl(cluster):
    return _program("kubectl")


@pytest.fixture(scope="session")
def helm(cluster):
    return _program("helm")


@pytest.fixture
def namespace(kubectl):
    """A fresh namespace, in which pods can be made at once."""
    name = f"test-{uuid.uuid4().hex[:8]}"
    kubectl("create", "namespace", name)
    kubectl("wait", "--namespace", name, "--for=create", "serviceaccount/default")
    yield name
    kubectl("delete", "namespace", name, "--wait=false", "--ignore-not-found")


@pytest.fixture(scope="session")
def retag(cluster):
    """`retag(image, name)` gives an image on the node a second name, as if a new release were loaded."""
    enter = ("--target", _first_process(cluster), "--mount")
    return lambda image, name: _program("nsenter")(
        *enter, "ctr", "--namespace=k8s.io", "images", "tag", "--force", image, name
    )
