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

_SIGNATURE = numba.int64(numba.boolean, *[numba.int64] * 10)


def _fingerprint() -> str:
    here = Path(__file__).parent
    digest = hashlib.sha256(
        f"{binding.get_host_cpu_name()} {binding.get_host_cpu_features().flatten()}".encode()
    )
    for source in (*sorted(here.glob("*.py")), here.parent / "bounds.py", here.parent / "wire.py"):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


# Taken at import: by the first `load`, an upgrade may have changed the files under this process.
_NAME = f"transfer_{_fingerprint()}"


@functools.cache
def load() -> Any:
    """`frames.transfer` as machine code, for every dtype and layout."""
    # Numba names its cache files after the function, and watches only that function's own source file.
    # A name for each version of all our sources and each processor keeps stale code out. It also means
    # that ranks which compile at once can only replace a file with its equal.
    frames.transfer.__qualname__ = _NAME
    dispatcher = numba.njit(nogil=True, error_model="numpy")(frames.transfer)
    try:
        dispatcher.enable_caching()
    except RuntimeError:
        logger.warning(
            "No folder can hold compiled kernels, so each start compiles them: set NUMBA_CACHE_DIR."
        )
    dispatcher.compile(_SIGNATURE)
    dispatcher.disable_compile()
    return dispatcher


def precompile() -> None:
    """Fill the cache, so that no engine's start-up waits for the compiler."""
    load()
