import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("tool", "answer", "message"),
    [("uname", "Darwin", "use a Linux VM"), ("getconf", "glibc 2.28", "need glibc 2.31 or newer")],
)
def test_setup_stops_at_once_where_it_cannot_work(tmp_path, tool, answer, message):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / tool).write_text(f"#!/bin/sh\necho {answer}\n")
    (tmp_path / tool).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", tmp_path / "scripts/setup.sh"], env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert message in done.stderr
    assert not (tmp_path / ".venv").exists()


def test_the_pins_meet_every_declared_dependency():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = config["project"]
    declared = (
        project["dependencies"] + project["optional-dependencies"]["cpu"] + config["dependency-groups"]["dev"]
    )
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    for wanted in map(Requirement, declared):
        assert wanted.name in pins, "run `make pins`"
        assert pins[wanted.name] in wanted.specifier, "run `make pins`"
