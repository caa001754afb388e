"""A checkpoint of two layers that is just large enough to have an identity, and scales for it."""

import json

import safetensors.torch
import torch

from kvbaton.calibration import scales
from kvbaton.spec.cache import DESCRIPTION

GROUPED = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 3}
LATENT = {"num_hidden_layers": 2, "num_attention_heads": 4, "kv_lora_rank": 8}


def module(layer):
    return f"model.layers.{layer}.self_attn"


def weights(shift=0):
    """No generator makes these, since the stored scale files hold their digests."""
    names = [f"{module(layer)}.{part}_proj.weight" for layer in range(2) for part in "qkv"]
    values = torch.arange(48).reshape(6, 8) + shift
    return {name: ((values + index) / 64).bfloat16() for index, name in enumerate(names)}


def layers(config=GROUPED):
    """Each value tells its layer, plane, head and channel."""
    shapes = scales.Geometry.of(config).shapes
    return {
        layer: scales.Layer(
            module(layer),
            {
                plane: (1 + 100 * layer + 10 * index + torch.arange(heads * width).reshape(heads, width))
                / 256
                for index, (plane, (heads, width)) in enumerate(shapes.items())
            },
        )
        for layer in range(2)
    }


def make(folder, *shards, config=GROUPED, description=None):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    shards = shards or [weights()]
    for index, tensors in enumerate(shards):
        safetensors.torch.save_file(tensors, folder / f"model-{index}.safetensors")
    if len(shards) > 1:
        listed = {name: f"model-{index}.safetensors" for index, each in enumerate(shards) for name in each}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))
    if description is not None:
        (folder / DESCRIPTION).write_text(json.dumps(description))
    return folder


def saved(path, model, config=GROUPED):
    scales.save(path, layers(config), scales.Geometry.of(config), "the/model", model)
    return path
