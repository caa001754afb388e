"""The command that runs a launch in this Python environment."""

import dataclasses
import json
import os
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from kvbaton.cli.installation import installed_accelerator
from kvbaton.spec.launch import Launch

# The `vllm` command looks for a distribution named `vllm`, which the CPU build is not.
_SERVER = "vllm.entrypoints.launchers.api_server.entry"
_FOLLOWER = "kvbaton.engine.follower"
_RAY_NODE = "kvbaton.engine.ray_node"
_TORCH_COMPANIONS = ("torchaudio", "torchcodec", "torchvision")


def command(launch: Launch) -> tuple[list[str], dict[str, str]]:
    """The whole argv and the whole environment, ready for `Popen`."""
    return arguments(launch, sys.executable), environment(launch.env)


def environment(variables: Mapping[str, str]) -> dict[str, str]:
    """For a child that imports torch."""
    env = {**os.environ, **variables, "PYTHONUNBUFFERED": "1"}
    if hidden := _mismatched_companions():
        startup = str(Path(__file__).with_name("startup"))
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, env.get("PYTHONPATH")]))
        env["KVBATON_HIDDEN_MODULES"] = " ".join(hidden)
    return env


def arguments(launch: Launch, python: str) -> list[str]:
    argv = [python, "-m", _FOLLOWER if "--headless" in launch.argv else _SERVER, *launch.argv]
    if node := launch.ray:
        wrapper = [python, "-m", _RAY_NODE, json.dumps(dataclasses.asdict(node))]
        argv = [*wrapper, *argv] if node.is_head else wrapper
    return argv


def _mismatched_companions() -> list[str]:
    """vLLM requires these, and their default builds are for CUDA: beside a CPU torch they fail to import."""
    # Ascend has a CPU torch too, with companions that suit it and that vllm-ascend imports.
    if _build("torch") != "cpu" or installed_accelerator() == "ascend":
        return []
    return [name for name in _TORCH_COMPANIONS if _build(name) not in ("cpu", None)]


def _build(distribution: str) -> str | None:
    try:
        return metadata.version(distribution).partition("+")[2]
    except metadata.PackageNotFoundError:
        return None
