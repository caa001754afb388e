import subprocess
import sys

import pytest

from kvbaton.cli.engine import command
from kvbaton.spec.launch import Launch


@pytest.mark.parametrize(
    ("torch", "vision", "visible"),
    [
        ("2.0+cpu", "1.0", False),
        ("2.0+cpu", "1.0+cu130", False),
        ("2.0+cpu", "1.0+cpu", True),
        ("2.0", "1.0", True),
    ],
)
def test_torchvision_is_hidden_from_engines_only_when_its_build_mismatches(
    tmp_path, monkeypatch, torch, vision, visible
):
    for name, version in (("torch", torch), ("torchvision", vision)):
        info = tmp_path / f"{name}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (tmp_path / "torchvision.py").touch()
    (tmp_path / "theirs.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    _, env = command(Launch((), {}))
    code = "import theirs, importlib.util; print(importlib.util.find_spec('torchvision') is not None)"
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip() == str(visible)
