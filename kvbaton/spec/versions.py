"""Which releases of vLLM an engine may run."""

import re

from kvbaton.errors import KvbatonError

# vllm-ascend pairs with the first and the last, and `make setup` installs the CPU build of the second.
TESTED = ((0, 30), (0, 32), (0, 35))

_NAMES = ", ".join(f"{major}.{minor}" for major, minor in TESTED)


def release(version: str) -> tuple[int, int]:
    """(0, 35) for 0.35.1rc1+cpu. Raises KvbatonError for one outside the tested range."""
    found = re.match(r"(\d+)\.(\d+)", version)
    numbers = (int(found[1]), int(found[2])) if found else (0, 0)
    if not TESTED[0] <= numbers <= TESTED[-1]:
        raise KvbatonError(
            f"vLLM is at version {version}, whose connector interface kvbaton does not know: "
            f"install one of {_NAMES}, or use an image that has it"
        )
    return numbers


def caveat(version: str) -> str | None:
    """The warning that a version between two tested ones gets. Raises as `release` does."""
    if release(version) in TESTED:
        return None
    return f"vLLM {version} lies between the tested versions ({_NAMES}), so only the probe vouches for it"
