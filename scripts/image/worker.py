"""What a worker image adds to its base, whose packages were built and tested together."""

import re
import runpy
from collections.abc import Iterable
from importlib import metadata, util
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# Only the operator and the router use these, and they ask for newer libraries than a base may have.
CONTROL_ONLY = ("kopf", "kubernetes")

CANN = Path("/usr/local/Ascend/ascend-toolkit/set_env.sh")
ATB = Path("/usr/local/Ascend/nnal/atb/set_env.sh")


def wanted(project: dict[str, Any], kind: str, has: dict[str, str]) -> tuple[list[str], list[str]]:
    """The requirements that the base lacks, and the libraries that it has in too old a version."""
    missing, old = [], []
    for requirement in map(Requirement, project["dependencies"]):
        name = canonicalize_name(requirement.name)
        if name in CONTROL_ONLY:
            continue
        if name not in has:
            missing.append(str(requirement))
        elif not requirement.specifier.contains(has[name], prereleases=True):
            old.append(str(requirement))

    # Of the engine's own stack, any version that the base has is the right one.
    extras = project["optional-dependencies"]
    missing += [name for name in ("numba", "pyzmq") if name not in has]
    if "ray" not in has:
        missing += extras["ray"]
    if not util.find_spec("mooncake"):  # by module, since some bases build it from source
        pinned = next(Requirement(line) for line in extras["cpu"] if line.startswith("mooncake"))
        missing.append(f"mooncake-transfer-engine{_mooncake_build(kind)}{pinned.specifier}")
    return missing, old


def _mooncake_build(kind: str) -> str:
    if kind != "cuda":
        return "-non-cuda" if kind == "cpu" else "-npu"
    version = Path(str(metadata.distribution("torch").locate_file("torch/version.py")))
    return "" if str(runpy.run_path(str(version))["cuda"]).startswith("12.") else "-cuda13"


def pins(has: dict[str, str]) -> list[str]:
    return [f"{name}==={version}" for name, version in has.items()]


def pins_but_for(requirement: str, has: dict[str, str]) -> list[str]:
    """Lets one library move, as far as the packages that depend on it allow."""
    name = canonicalize_name(Requirement(requirement).name)
    return pins({other: version for other, version in has.items() if other != name}) + [
        f"{name}{limit.specifier}" for limit in _requirements() if canonicalize_name(limit.name) == name
    ]


def _requirements() -> Iterable[Requirement]:
    for distribution in metadata.distributions():
        if distribution.name == "kvbaton":
            continue
        for line in distribution.requires or ():
            try:
                requirement = Requirement(line)
            except ValueError:
                continue
            if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                yield requirement


def environment(bashrc: str, scripts: Iterable[Path]) -> str:
    """A script with the unconditional settings of a .bashrc, which as a whole is for interactive shells.

    CANN's scripts come last, since vllm-ascend's own lines replace the library path.
    """
    sources = [f"source {script}" for script in scripts]
    settings = re.findall(r"^(?:export|source|\.) .*[^\\\n]$", bashrc, re.MULTILINE)
    return "".join(f"{line}\n" for line in [*(s for s in settings if s not in sources), *sources])
