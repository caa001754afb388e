"""A model's files, read by tensor name and without loading the model."""

import contextlib
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from kvbaton.errors import KvbatonError

INDEX = "model.safetensors.index.json"

# Scale files store digests made by these two, so neither may change within a version of their format.
_PROJECTION = re.compile(r"\.(k_proj|v_proj|qkv_proj|kv_a_proj_with_mqa|c_attn|query_key_value)\.weight$")
_SAMPLED_ROWS = 4


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise KvbatonError(f"cannot read {path} ({error}): mend it, or download the model again") from None
    if not isinstance(found, dict):
        raise KvbatonError(f"{path} is not a JSON object: mend it, or download the model again")
    return found


def layer_number(name: str) -> int | None:
    """Of a tensor or a module, such as 3 for `model.layers.3.self_attn.attn`."""
    found = re.search(r"\.([0-9]{1,6})\.", name)
    return int(found[1]) if found else None


def shards(folder: Path) -> list[Path]:
    """The files that vLLM loads: those that the index lists, or else all."""
    if not (folder / INDEX).is_file():
        return sorted(folder.glob("*.safetensors"))
    if not isinstance(listed := read_json(folder / INDEX).get("weight_map"), dict):
        raise KvbatonError(f"{folder / INDEX} has no weight_map: mend it, or download the model again")
    return sorted({folder / str(name) for name in listed.values()})


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise KvbatonError(f"{path} {'is no file' if path.exists() else 'does not exist'}: check the path")
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise KvbatonError(
            f"cannot read {path} as safetensors ({error}): check the path, and that the whole file is there"
        ) from None


def tensors(folder: Path, wanted: Callable[[str], object]) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    for path in shards(folder):
        with opened(path) as file:
            found |= {name: file.get_tensor(name) for name in filter(wanted, file.keys())}
    return found


def fingerprints(folder: Path) -> dict[int, str]:
    """For each layer, a digest of the first rows of the weights that make its KV.

    It survives sharding the files anew, and saving bf16 weights as fp32. Quantized weights have none,
    since they cannot be compared with those that they were made from.
    """
    samples: dict[int, dict[str, bytes]] = defaultdict(dict)
    quantized = set()
    for path in shards(folder):
        with opened(path) as file:
            for name in filter(_PROJECTION.search, file.keys()):
                weight, layer = file.get_slice(name), layer_number(name)
                if layer is None:
                    continue
                if weight.get_dtype() in ("BF16", "F16", "F32"):
                    rows = weight[:_SAMPLED_ROWS].to(torch.bfloat16).contiguous()
                    samples[layer][name] = rows.view(torch.uint8).numpy().tobytes()
                else:
                    quantized.add(layer)
    return {
        layer: hashlib.sha256(b"".join(rows[name] for name in sorted(rows))).hexdigest()[:16]
        for layer, rows in sorted(samples.items())
        if layer not in quantized
    }
