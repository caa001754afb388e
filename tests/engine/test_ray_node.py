"""What stops a Ray node before it starts. `test_nodes` runs real ones."""

import os
import subprocess
import sys
from importlib import metadata

import pytest

from kvbaton.cli.engine import command
from kvbaton.cli.engine_log import root_cause
from kvbaton.engine import ray_node
from kvbaton.errors import KvbatonError
from kvbaton.plugins import cpu_ray
from kvbaton.protocol.routes import SECRET_VARIABLE
from kvbaton.spec.deployment import Spec
from kvbaton.spec.launch import Machine, launch

SPEC = Spec.model_validate({"model": "a/b", "decode": {"tensorParallel": 2, "nodes": 2, "executor": "ray"}})
LEADER = launch(SPEC, "decode", host="127.0.0.1", port=8200, machine=Machine(2, 1, True))


def cause(**variables):
    argv, env = command(LEADER)
    run = subprocess.run(argv, env=env | variables, capture_output=True, text=True, timeout=60)
    return root_cause(run.stderr.splitlines(), run.returncode)


def test_nodes_do_not_open_ray_to_the_network_without_a_secret():
    assert cause(**{SECRET_VARIABLE: ""}).startswith(f"{SECRET_VARIABLE} is not set")


def test_a_ray_without_tokens_is_refused(tmp_path):
    (tmp_path / "ray-2.9.3.dist-info").mkdir()
    (tmp_path / "ray-2.9.3.dist-info/METADATA").write_text("Name: ray\nVersion: 2.9.3\n")
    assert cause(PYTHONPATH=str(tmp_path)).startswith("Ray 2.9.3 has no authentication")


def test_a_missing_ray_is_named(monkeypatch):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", absent)
    with pytest.raises(KvbatonError, match=r"\[ray\] extra"):
        ray_node.run(LEADER.ray, [sys.executable])


def test_the_cpu_platform_is_replaced_only_where_the_launch_asks(monkeypatch):
    assert cpu_ray.platform() is None
    monkeypatch.setattr(os, "environ", {**LEADER.env})
    assert cpu_ray.platform().endswith(".CpuRayPlatform")
