"""Compiles the frame walk once per machine, and loads it from Numba's cache after that."""

import functools
import hashlib
import logging
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding

from kvbaton.kernels.cpu import frames

logger = logging.getLogger(__name__)

_SIGNATURE = numba.int64(numba.boolean, *[numba.int64] * 12)


def fingerprint(*others: Path) -> str:
    """Of this processor, our sources, and `others` that are compiled with them."""
    here = Path(__file__).parent
    digest = hashlib.sha256(
        f"{binding.get_host_cpu_name()} {binding.get_host_cpu_features().flatten()}".encode()
    )
    for source in (*sorted(here.glob("*.py")), here.parent / "bounds.py", here.parent / "wire.py", *others):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


# Taken at import: by the first `load`, an upgrade may have changed the files under this process.
_VERSION = fingerprint()


@functools.cache
def load() -> Any:
    """`frames.transfer` as machine code, for every dtype and layout."""
    return machine_code(frames.transfer, _SIGNATURE, _VERSION)


def machine_code(function: Any, signature: Any, version: str) -> Any:
    # Numba names its cache files after the function, and watches only that function's own source file.
    # A name for each version of all our sources and each processor keeps stale code out. It also means
    # that ranks which compile at once can only replace a file with its equal.
    function.__qualname__ = f"{function.__name__}_{version}"
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
    try:
        dispatcher.enable_caching()
    except RuntimeError:
        logger.warning(
            "No folder can hold compiled kernels, so each start compiles them: set NUMBA_CACHE_DIR."
        )
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


def precompile() -> None:
    """Fill the cache, so that no engine's start-up waits for the compiler."""
    load()
