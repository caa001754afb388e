"""The Containerfile's steps. They run inside the image that is being built, on the base's own Python."""

import compileall
import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from importlib import metadata, util
from pathlib import Path
from typing import Any, NoReturn

HERE = Path(__file__).parent
WHEELS = Path("/run/wheels")
PIP_SETTINGS, CERTIFICATES = Path("/run/secrets/pip"), Path("/run/secrets/ca")
SAVED = HERE / "saved"
DECLARED = HERE / "declared.json"
ADDED = HERE / "added.txt"  # the Python packages that the base lacked
ADDED_DEBS = HERE / "added-debs.txt"
PACKAGE = Path(sysconfig.get_path("purelib"), "kvbaton")
OFFLINE = bool(os.environ.get("OFFLINE"))

# Mooncake links to all three, even for TCP. Each with its packages for apt and for dnf.
LIBRARIES = {
    "libibverbs.so.1": (["libibverbs1", "ibverbs-providers"], ["libibverbs"]),
    "libnuma.so.1": (["libnuma1"], ["numactl-libs"]),
    "libcurl.so.4": (["libcurl4"], ["libcurl"]),
}

# pip may run as root, in a system's Python. No bytecode is left beside these scripts.
os.environ.update(
    PIP_BREAK_SYSTEM_PACKAGES="1", PIP_ROOT_USER_ACTION="ignore", DEBIAN_FRONTEND="noninteractive"
)
sys.dont_write_bytecode = True


def stop(message: str) -> NoReturn:
    sys.exit(f"kvbaton: error: {message}")


def succeeds(*command: str | Path, env: dict[str, str] | None = None, cwd: Path | None = None) -> bool:
    return subprocess.run(command, env={**os.environ, **(env or {})}, cwd=cwd).returncode == 0


def pip(action: str, *args: str | Path, constraints: Iterable[str] = ()) -> bool:
    env = {"PIP_NO_CACHE_DIR": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    if OFFLINE:
        env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(WHEELS)}
    if PIP_SETTINGS.exists():
        env |= dict(line.split("=", 1) for line in PIP_SETTINGS.read_text().splitlines())
    if CERTIFICATES.exists() and CERTIFICATES.stat().st_size:
        env["PIP_CERT"] = str(CERTIFICATES)
    with tempfile.NamedTemporaryFile("w") as file:
        file.write("\n".join(constraints))
        file.flush()
        return succeeds(sys.executable, "-m", "pip", action, "--quiet", "-c", file.name, *args, env=env)


def need(action: str, *args: str | Path, what: str, constraints: Iterable[str] = ()) -> None:
    if not pip(action, *args, constraints=constraints):
        cure = (
            "fill the folder of wheels with --save-wheels, on the same base and platform"
            if OFFLINE
            else "if pip names a conflict, use another base; else check the network and PIP_INDEX_URL"
        )
        stop(f"could not {action} {what}: {cure}")


def installed() -> dict[str, str]:
    """Where a name comes twice, the one that Python imports."""
    found = reversed([one for one in metadata.distributions() if one.name])
    return {re.sub(r"[-_.]+", "-", one.name).lower(): one.version for one in found}


def declare(pyproject: str) -> None:
    import tomllib

    whole = tomllib.loads(Path(pyproject).read_text())
    needs = {key: whole["project"][key] for key in ("dependencies", "optional-dependencies")}
    DECLARED.write_text(json.dumps({**needs, "backend": whole["build-system"]["requires"]}))


def declared() -> Any:
    return json.loads(DECLARED.read_text())


def tested_versions() -> list[str]:
    return (HERE / "requirements.txt").read_text().splitlines()


def tools() -> None:
    """What builds kvbaton's wheel. It stays out of the images."""
    backend = declared()["backend"]
    need("install", "--target", HERE / "tools", *backend, what="hatchling", constraints=tested_versions())


def packages(kind: str) -> None:
    before = installed()
    if kind == "control":
        needed = declared()["dependencies"]
        need("install", *needed, what="kvbaton's dependencies", constraints=tested_versions())
    else:
        check_base(kind)
        system_libraries()
        worker_packages(kind)
    ADDED.write_text("".join(f"{name}=={to}\n" for name, to in sorted(installed().items() - before.items())))


def check_base(kind: str) -> None:
    if absent := [name for name in ("torch", "vllm") if not util.find_spec(name)]:
        stop(f"the base of the {kind} image has no {' and no '.join(absent)}: give a vLLM image with --base")
    import worker

    if kind.startswith("ascend") and not worker.CANN.exists():
        stop(f"the base of the {kind} image has no {worker.CANN}: give a vllm-ascend image with --base")


def worker_packages(kind: str) -> None:
    import worker

    missing, old = worker.wanted(declared(), kind, installed())
    if missing:
        need("install", *missing, what=", ".join(missing), constraints=worker.pins(installed()))
    for requirement in old:
        # Where the base cannot do without its own version, the last step shows whether kvbaton starts on it.
        if not pip("install", requirement, constraints=worker.pins_but_for(requirement, installed())):
            print(f"kvbaton: warning: kvbaton is tested with {requirement}, but the base's version stays")


def absent_libraries() -> list[str]:
    absent = []
    for name in LIBRARIES:
        try:
            ctypes.CDLL(name)
        except OSError:
            absent.append(name)
    return absent


def debs() -> set[str]:
    listing = ["dpkg-query", "--show", "--showformat", "${Package}=${Version}\n"]
    return set(subprocess.check_output(listing, text=True).split())


def system_libraries() -> None:
    absent = absent_libraries()
    if not absent:
        return
    if OFFLINE:
        if saved := sorted(WHEELS.glob("*.deb")):
            succeeds("dpkg", "--install", *saved)
    elif shutil.which("apt-get"):
        before = debs()
        succeeds("apt-get", "update", "-qq")
        names = [package for name in absent for package in LIBRARIES[name][0]]
        succeeds("apt-get", "install", "-qq", "--no-install-recommends", *names)
        succeeds("sh", "-c", "apt-get clean; rm -rf /var/lib/apt/lists/*")
        ADDED_DEBS.write_text("\n".join(sorted(debs() - before)))
    elif manager := shutil.which("dnf") or shutil.which("yum"):
        succeeds(manager, "install", "-y", *(package for name in absent for package in LIBRARIES[name][1]))
        succeeds(manager, "clean", "all")
    if absent := absent_libraries():
        stop(f"Mooncake needs {', '.join(absent)}, which could not be installed: use a base that has them")


def download() -> None:
    SAVED.mkdir()
    backend = declared()["backend"]
    need("download", "--dest", SAVED, *backend, what="hatchling", constraints=tested_versions())
    if added := ADDED.read_text().split():
        need("wheel", "--no-deps", "--wheel-dir", SAVED, *added, what=", ".join(added))
    if ADDED_DEBS.exists():
        succeeds("apt-get", "update", "-qq")
        if not succeeds("apt-get", "download", "-qq", *ADDED_DEBS.read_text().split(), cwd=SAVED):
            stop("could not download the system libraries: check the network, or build with `-- --no-cache`")


def prepare(kind: str) -> None:
    """What a worker needs as it starts."""
    import worker

    bashrc = Path("/root/.bashrc")
    scripts = [script for script in (worker.CANN, worker.ATB) if script.exists()]
    settings = worker.environment(bashrc.read_text() if bashrc.exists() else "", scripts)
    (HERE / "environment.sh").write_text(settings)

    cache = Path(os.environ["NUMBA_CACHE_DIR"])
    cache.mkdir(parents=True, exist_ok=True)
    if kind == "cpu":
        precompile()
    for path in (cache, *cache.rglob("*")):  # for whichever user a pod runs as
        path.chmod(0o777 if path.is_dir() else 0o666)


def precompile() -> None:
    """Nodes with the builder's kind of processor then skip the compiler.

    It is the slowest step, so it runs on the kernels alone, ahead of the rest of the source.
    """
    shutil.copytree(HERE / "kernels", PACKAGE / "kernels", dirs_exist_ok=True)
    (PACKAGE / "__init__.py").touch()
    fix_kernel_times()
    script = "from kvbaton.kernels import attention, cpu; cpu.precompile(); attention.precompile()"
    if not succeeds(sys.executable, "-Bc", script):
        print("kvbaton: warning: the kernels were not compiled, so each pod compiles them as it starts")
    shutil.rmtree(PACKAGE)


def fix_kernel_times() -> None:
    """Numba trusts its cache only for a source of the same path, size and time."""
    for source in (PACKAGE / "kernels").rglob("*.py"):
        os.utime(source, (0, 0))


def kvbaton(kind: str) -> None:
    wheel = next((HERE / "dist").glob("*.whl"))
    need("install", "--no-deps", "--no-index", "--ignore-installed", wheel, what="kvbaton")
    fix_kernel_times()
    compileall.compile_dir(PACKAGE / "kernels", quiet=1)
    start: list[str | Path] = ["kvbaton"] if kind == "control" else [HERE / "entrypoint.sh", "decode"]
    if subprocess.run([*start, "--help"], stdout=subprocess.DEVNULL).returncode:
        stop("kvbaton does not start on this base, for the reason above: use a newer one")


if __name__ == "__main__":
    if not util.find_spec("tomllib") or not util.find_spec("pip"):
        stop(f"the base needs Python 3.11 or newer with pip, and has {sys.version.split()[0]}: use another")
    steps: dict[str, Any] = {
        step.__name__: step for step in (declare, tools, packages, download, prepare, kvbaton)
    }
    steps[sys.argv[1]](*sys.argv[2:])
