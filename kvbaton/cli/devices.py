"""This machine's devices, found without importing torch, and which of them each engine gets."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from kvbaton.errors import KvbatonError
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.deployment import Spec

VISIBLE = {"ascend": "ASCEND_RT_VISIBLE_DEVICES", "cuda": "CUDA_VISIBLE_DEVICES"}
_DEVICE_FILES = Path("/dev")


def devices(accelerator: str, env: Mapping[str, str]) -> list[str]:
    """Those that `env` lists, or else all, in the words that the accelerator's variable takes."""
    if (listed := env.get(VISIBLE[accelerator])) is not None:
        return [name.strip() for name in listed.split(",") if name.strip() not in ("", "-1")]
    # A container numbers its devices from 0, whichever of the node's they are.
    count = len(list(_DEVICE_FILES.glob("davinci[0-9]*"))) if accelerator == "ascend" else _gpus()
    return [str(index) for index in range(count)]


def deal_devices(spec: Spec, envs: Mapping[Role, Mapping[str, str]]) -> list[dict[str, str]]:
    """For each engine of each role in turn, the variable that gives it devices of its own.

    Left alone, all would take the first. A device that is listed twice is dealt to two engines.
    """
    dealt: list[dict[str, str]] = []
    taken: list[str] = []
    for role, env in envs.items():
        workers, ranks = spec.workers(role), spec.ranks(role)
        if spec.accelerator is None or spec.accelerator == "cpu":
            dealt += [{}] * workers.replicas
            continue
        variable, listed = VISIBLE[spec.accelerator], devices(spec.accelerator, {**os.environ, **env})
        for index in range(workers.replicas):
            free = [name for name in dict.fromkeys(listed) if listed.count(name) > taken.count(name)]
            if len(free) < ranks:
                needed = sum(spec.workers(each).replicas * spec.ranks(each) for each in envs)
                raise KvbatonError(
                    f"the engines need {needed} {spec.accelerator} devices, and {len(listed)} are visible, "
                    f"which leaves {len(free)} for {role}-{index}: use fewer ranks, or share a device by "
                    f"listing it twice in {variable} and giving -- --gpu-memory-utilization 0.4"
                )
            taken += free[:ranks]
            dealt.append({variable: ",".join(free[:ranks])})
    return dealt


def _gpus() -> int:
    try:
        listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith("GPU ") for line in listing.stdout.splitlines())
