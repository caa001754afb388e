"""The user's folder. A file has its name there only once it is whole and on the disk."""

import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from kvbaton.errors import KvbatonError

WRITE_ERRORS = (OSError, SafetensorError)
_PARTIAL = ".partial"
# Other workers may share the folder, and none is this long over a file.
_ABANDONED_SECONDS = 3600


def path_of(folder: Path, export_id: str) -> Path:
    return folder / f"{export_id}.safetensors"


def prepare(folder: Path) -> None:
    """Prove that files can be written, and clear what workers that died have left half written."""
    trial = secrets.token_hex(16)
    try:
        write(folder, trial, {"trial": torch.zeros(1)}, {})
        remove(folder, trial)
        for partial in (folder / _PARTIAL).iterdir():
            with suppress(OSError):
                if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                    partial.unlink()
    except WRITE_ERRORS as error:
        raise KvbatonError(
            f"hidden states cannot be written to {folder} ({error}): name a folder or volume that has room, "
            f"and that user {os.getuid()} may write"
        ) from None


def write(folder: Path, export_id: str, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
    """Raises one of `WRITE_ERRORS`, and then leaves nothing behind."""
    path, partial = path_of(folder, export_id), folder / _PARTIAL / export_id
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, partial, metadata)
        # vLLM's own reader opens this first, to wait for a writer. Ours has finished by then.
        _lock_of(path).touch()
        with suppress(PermissionError):  # safetensors ignores the umask, and some volumes have no modes
            partial.chmod(_lock_of(path).stat().st_mode)
        with partial.open("rb") as file:
            os.fsync(file.fileno())  # a network volume may tell only now that it is full
        partial.rename(path)
    except WRITE_ERRORS:
        for each in (partial, _lock_of(path)):
            with suppress(OSError):
                each.unlink()
        raise


def remove(folder: Path, export_id: str) -> None:
    path = path_of(folder, export_id)
    path.unlink(missing_ok=True)
    _lock_of(path).unlink(missing_ok=True)


def _lock_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.lock")
