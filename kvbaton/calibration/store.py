"""What is kept on this machine: models from the hub, and what is derived from them."""

import contextlib
import fcntl
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from huggingface_hub import constants, snapshot_download

from kvbaton.calibration import checkpoint
from kvbaton.errors import KvbatonError
from kvbaton.protocol.calibration import Source

_WANTED = ["*.json", "*.safetensors", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]
_OTHER_FORMATS = ["consolidated*", "original/*", "onnx/*"]


def model_folder(source: Source) -> Path:
    """Fetched into the cache in which the engine will look for it."""
    folder = Path(source.model) if os.path.isdir(source.model) else _snapshot(source)
    files = checkpoint.shards(folder)
    if not files:
        raise KvbatonError(f"{source.model} has no weights in safetensors files, which C8 needs: convert it")
    if missing := [path for path in files if not path.is_file()]:
        raise KvbatonError(f"{missing[0]} is missing: download the model again")
    return folder.absolute()


def _snapshot(source: Source) -> Path:
    try:
        return Path(
            snapshot_download(
                source.model,
                revision=source.revision,
                token=source.token,
                cache_dir=source.download_dir,
                allow_patterns=_WANTED,
                ignore_patterns=_OTHER_FORMATS,
            )
        )
    except Exception as error:  # the client passes on those of its several transports
        cause = str(error).strip().partition("\n")[0]
        raise KvbatonError(
            f"cannot fetch {source.model} ({cause:.300}): check the network, or name a model's folder"
        ) from None


def stamps(files: Iterable[Path]) -> list[object]:
    """These change whenever a file does, and cost no reading."""
    return [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]


@contextlib.contextmanager
def entry(kind: str, key: object) -> Iterator[Path]:
    """The path, which may not exist yet, of what is made from `key`. No other process holds it meanwhile."""
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]
    folder = Path(constants.HF_ASSETS_CACHE, "kvbaton", kind).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The kernel lets go of the lock when its holder dies, however that happens.
        with (folder / f"{name}.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                print(f"Waiting for another kvbaton that makes the same {kind}", file=sys.stderr, flush=True)
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield folder / name
    except OSError as error:
        raise KvbatonError(
            f"cannot write in {folder} ({error.strerror}): set HF_ASSETS_CACHE to a folder with room"
        ) from None
