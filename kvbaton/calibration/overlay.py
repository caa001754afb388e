"""A checkpoint with scales added, for vllm-ascend, whose loader takes them from nowhere else.

It is a folder of links to the model's files, so the model's own may be read-only and nothing is copied.
"""

import hashlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from kvbaton.calibration import checkpoint, store
from kvbaton.calibration.checkpoint import INDEX
from kvbaton.calibration.scales import Geometry, Layer, named_tensors
from kvbaton.errors import KvbatonError
from kvbaton.spec.cache import ADDED_SCALES, DESCRIPTION, SWITCHES


def with_scales(model: Path, layers: Mapping[int, Layer], geometry: Geometry) -> Path:
    """Every node of an engine arrives at the same path, as Ray needs: it hands its ranks the leader's."""
    tensors = named_tensors(layers, geometry)
    written = {ADDED_SCALES: safetensors.torch.save(tensors)}
    written[DESCRIPTION] = json.dumps(_description(model, layers, tensors), indent=1).encode()
    if (model / INDEX).is_file():  # vLLM then loads only the files that it lists
        index = checkpoint.read_json(model / INDEX)
        index["weight_map"] |= dict.fromkeys(tensors, ADDED_SCALES)
        written[INDEX] = json.dumps(index, indent=1).encode()
    # A model's folder may hold anything beside the model, and that may differ from node to node.
    linked = sorted(each.name for each in model.iterdir() if each.name not in written)
    linked = [name for name in linked if not name.startswith(".")]
    digests = [hashlib.sha256(data).hexdigest() for data in written.values()]
    with store.entry("checkpoint", [str(model), digests]) as folder:
        if not folder.exists():
            draft = folder.with_suffix(".partial")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            for name, data in written.items():
                (draft / name).write_bytes(data)
            draft.rename(folder)
        for link in folder.iterdir():
            if link.is_symlink() and link.name not in linked:
                link.unlink()
        for name in linked:
            if not (folder / name).is_symlink():
                (folder / name).symlink_to(model / name)
    return folder


def _description(
    model: Path, layers: Mapping[int, Layer], tensors: Mapping[str, torch.Tensor]
) -> dict[str, Any]:
    if (model / DESCRIPTION).exists():
        described = checkpoint.read_json(model / DESCRIPTION)
    else:
        described = {}  # vllm-ascend looks up each fused weight's parts, and fails on one that is not listed
        for path in checkpoint.shards(model):
            with checkpoint.opened(path) as file:
                described |= dict.fromkeys(file.keys(), "FLOAT")
    # Some of vLLM's models skip a tensor that they have no place for.
    modules = {name.rsplit(".", 2)[0] for name in described}
    for number, layer in layers.items():
        if layer.module not in modules:
            raise KvbatonError(
                f"layer {number}'s scales are named after {layer.module!r:.200}, which {model} lacks: "
                "rename them after the checkpoint's own attention modules"
            )
    switch, kind = SWITCHES["latent" if "latent" in layers[0].scales else "grouped"]
    return described | dict.fromkeys(tensors, kind) | {switch: kind}
