import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer

from kvbaton.cli import plan as planning
from kvbaton.cli.commands.plan import plan as command
from tests.router.conftest import loop, start  # noqa: F401

# Made up, and as version 1 was first written. Never change it: it stands for the files that people keep.
SPEEDS = Path(__file__).with_name("speeds-v1.json")


@pytest.fixture
def plan(capfd, monkeypatch):
    """The command in this process, with a shorter sample of a rate."""
    for name in ("KVBATON_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(planning, "_FEWEST_REQUESTS", 100)
    monkeypatch.setattr(planning, "_LIVES", 8)
    monkeypatch.setattr(planning, "_FEW_MISSES", 5)
    app = typer.Typer()
    app.command()(command)

    def run(*args):
        capfd.readouterr()
        app(list(map(str, args)), standalone_mode=False)
        out, err = capfd.readouterr()
        return SimpleNamespace(out=out, err=err, report=json.loads(out) if "--json" in args else None)

    return run


@pytest.fixture
def speeds(tmp_path):
    """The file, with the fields at some paths changed."""

    def changed(**changes):
        fields = json.loads(SPEEDS.read_text())
        for path, value in changes.items():
            *parents, name = path.split("__")
            holder = fields
            for parent in parents:
                holder = holder[parent]
            holder[name] = value
        (file := tmp_path / "speeds.json").write_text(json.dumps(fields))
        return file

    return changed
