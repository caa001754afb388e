"""Gives the running virtual environment the system libraries that this machine lacks, with no root.

Debian's packages are unpacked into it, and a .pth file loads their libraries as each Python starts. The
dynamic linker then finds them by name, with no LD_LIBRARY_PATH to remember.
"""

import ctypes
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from kvbaton.cli.installation import SYSTEM_LIBRARIES, install_advice, missing_libraries

UNPACKED = Path(sys.prefix, "system")
PRELOAD = Path(sysconfig.get_path("purelib"), "kvbaton_system_libraries.pth")


def main() -> None:
    missing = missing_libraries()
    if not missing:
        return
    if not shutil.which("apt-get"):
        sys.exit(f"kvbaton: error: {install_advice(missing)}")
    packages = [SYSTEM_LIBRARIES[name][0] for name in missing]
    print(f"Unpacking {', '.join(packages)} into .venv", flush=True)
    try:
        unpack(packages)
        paths = [path for name in missing for path in load(name)]
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error.stderr}kvbaton: error: could not fetch the packages. {install_advice(missing)}")
    except OSError as error:
        sys.exit(f"kvbaton: error: {error}. {install_advice(missing)}")
    with PRELOAD.open("a") as preload:
        for path in paths:
            inside = f"/{path.relative_to(sys.prefix)}"
            preload.write(f"import ctypes, sys; ctypes.CDLL(sys.prefix + {inside!r})\n")


def unpack(packages: list[str]) -> None:
    """With all that they depend on. Given its own lists and cache, apt needs no root."""
    with tempfile.TemporaryDirectory() as scratch:
        for folder in ("lists", "archives"):
            Path(scratch, folder, "partial").mkdir(parents=True)
        options = (
            f"Dir::State::Lists={scratch}/lists",
            f"Dir::Cache={scratch}",
            "Dir::State::status=/dev/null",  # as if nothing were installed, so a half-done upgrade is no bar
            "Debug::NoLocking=true",
        )
        apt = ["apt-get", "--yes", *(f"--option={option}" for option in options)]
        # This fails if any source does, even one that we have no use for. The next step is the judge.
        subprocess.run([*apt, "update"], capture_output=True)
        fetch = [*apt, "install", "--download-only", "--no-install-recommends", *packages]
        subprocess.run(fetch, check=True, capture_output=True, text=True)
        for package in Path(scratch, "archives").glob("*.deb"):
            subprocess.run(["dpkg-deb", "-x", package, UNPACKED], check=True, capture_output=True, text=True)


def load(name: str) -> list[Path]:
    """Load an unpacked library, after any that it needs and the machine lacks. Returns all, in that order."""
    path = next(UNPACKED.rglob(name), None)
    if path is None:
        raise OSError(f"no package held {name}")
    loaded = []
    while True:
        try:
            ctypes.CDLL(str(path))
        except OSError as error:
            needed, _, reason = str(error).partition(": ")
            if "/" in needed or not reason.startswith("cannot open shared object"):
                raise
            loaded += load(needed)
        else:
            return [*loaded, path]


if __name__ == "__main__":
    main()
