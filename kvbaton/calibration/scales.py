"""The scale file: one safetensors file whose tensors vllm-ascend loads as it does a checkpoint's own.

A cache stores `round(x / scale)` as int8. docs/api.md describes the format, and every version of it must
go on loading.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch

from kvbaton.calibration import checkpoint
from kvbaton.calibration.checkpoint import layer_number
from kvbaton.errors import KvbatonError
from kvbaton.spec.cache import DESCRIPTION

__all__ = ["Geometry", "Layer", "check", "layer_number", "load", "named_tensors", "save"]

VERSION = "1"
_VERSION, _MODEL, _WEIGHTS = "kvbaton.scales.version", "kvbaton.scales.model", "kvbaton.scales.weights"

# What follows an attention module's name in the key of a plane's scale. Its offset's key ends in `offset`.
_SUFFIXES = {"K": ".k_proj.kv_cache_scale", "V": ".v_proj.kv_cache_scale", "latent": ".fa_k.scale"}
_CURE = "run `kvbaton calibrate` on this model"


@dataclass(frozen=True)
class Geometry:
    """What a model needs scales for."""

    layers: int
    shapes: Mapping[str, tuple[int, int]]  # of K and V: [global heads, width]. Of MLA's latent: [1, 1].
    query_heads: int
    draft_layers: int = 0  # numbered after the others. They may have scales, and need none.

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """`config` is a config.json, or a `transformers` config's `to_dict()`."""
        config = config.get("text_config") or config

        def count(*names: str, default: int | None = None) -> int:
            values = (value for name in names if isinstance(value := config.get(name), int) and value > 0)
            if (found := next(values, default)) is None:
                raise KvbatonError(f"the model's config has no {names[0]}, so its cache cannot be C8")
            return found

        query_heads = count("num_attention_heads", "n_head")
        if config.get("kv_lora_rank"):
            shapes = {"latent": (1, 1)}
        else:
            heads = count("num_key_value_heads", default=query_heads)
            width = count("head_dim", default=0) or count("hidden_size", "n_embd") // query_heads
            shapes = {"K": (heads, width), "V": (heads, count("v_head_dim", default=width))}
        drafts = count("num_nextn_predict_layers", default=0)
        return cls(count("num_hidden_layers", "n_layer"), shapes, query_heads, drafts)


@dataclass(frozen=True)
class Layer:
    module: str  # its attention, as the checkpoint names it: `model.layers.0.self_attn`
    scales: Mapping[str, torch.Tensor]  # float32, with the keys and shapes of `Geometry.shapes`


def check(
    name: str,
    scale: torch.Tensor | None,
    offset: torch.Tensor | None,
    shape: tuple[int, int],
    dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """One plane's scale as float32 of `shape` on the CPU, if an engine that computes in `dtype` can use it.

    `name` says whose it is, layer included.
    """
    if scale is None:
        raise KvbatonError(f"{name} is missing: {_CURE}")
    heads, width = shape
    sizes = [size for size in scale.shape if size != 1]
    if scale.numel() != heads * width or sizes not in ([], [heads * width], [heads, width]):
        needed = "one value" if heads * width == 1 else f"{heads} heads of {width} channels"
        raise KvbatonError(f"{name} has the shape {list(scale.shape)}, but this model has {needed}: {_CURE}")
    if not scale.is_floating_point():
        raise KvbatonError(f"{name} is of type {scale.dtype}, but scales are floats: {_CURE}")
    scale = scale.detach().to("cpu", torch.float32).reshape(shape).clone()
    cast = scale.to(dtype)
    unusable = ~((cast > 0) & cast.isfinite() & cast.reciprocal().isfinite())
    if unusable.any():
        head, channel = unusable.nonzero()[0].tolist()
        raise KvbatonError(
            f"{name} is {scale[head, channel]:g} at head {head}, channel {channel}, but a scale and its "
            f"reciprocal must be positive and finite in {str(dtype).removeprefix('torch.')}: {_CURE}"
        )
    if offset is not None and len(shifts := (values := offset.cpu().float())[values != 0]):
        raise KvbatonError(
            f"{name} comes with an offset of {shifts[0]:g}, which attention would ignore: "
            f"quantize the cache symmetrically, or {_CURE}"
        )
    return scale


def load(
    source: Path | str,
    geometry: Geometry,
    *,
    weights: Path | None = None,
    dtype: torch.dtype = torch.float32,
    every_layer: bool = True,
) -> dict[int, Layer]:
    """The checked scales of a scale file, or of a checkpoint's folder, by layer number.

    With `weights`, the model's folder, a file that was measured on other weights is refused. Without
    `every_layer`, a checkpoint may leave layers in floats, as vllm-ascend lets it.
    """
    source, numbers = Path(source), set(range(geometry.layers))
    metadata: dict[str, str] = {}
    if source.is_dir():
        described = _described(source)
        found = checkpoint.tensors(source, lambda key: _is_scale(key) or _is_scale(_twin(key)))
        # vllm-ascend quantizes the layers that the description lists, whatever tensors there are.
        found = {key: tensor for key, tensor in found.items() if layer_number(key) in described}
        numbers = numbers | described if every_layer else described
    else:
        with checkpoint.opened(source) as file:
            metadata = file.metadata() or {}
            if (version := metadata.get(_VERSION, VERSION)) != VERSION:
                raise KvbatonError(
                    f"{source} is in version {version:.20} of the scale format, and this kvbaton reads "
                    f"version {VERSION}: upgrade kvbaton, or {_CURE}"
                )
            keys = [key for key in list(file.keys()) if _is_scale(key) or _is_scale(_twin(key))]
            found = {key: file.get_tensor(key) for key in keys}
    try:
        layers = _layers(found, numbers, geometry, dtype)
        if weights is not None and _WEIGHTS in metadata:
            _check_weights(metadata, checkpoint.fingerprints(weights))
    except KvbatonError as error:
        raise KvbatonError(f"{source}: {error}") from None
    return layers


def named_tensors(layers: Mapping[int, Layer], geometry: Geometry) -> dict[str, torch.Tensor]:
    """One for each parameter that vllm-ascend makes, since it leaves MLA's uninitialized."""
    found: dict[str, torch.Tensor] = {}
    for layer in layers.values():
        if (latent := layer.scales.get("latent")) is None:
            for plane, scale in layer.scales.items():
                key = layer.module + _SUFFIXES[plane]
                found |= {key: scale.flatten().clone(), _twin(key): torch.zeros(scale.numel())}
            continue
        # Queries are quantized on the fly, and the latent is both key and value.
        for name, scale in (("q", torch.ones(geometry.query_heads, 1)), ("k", latent), ("v", latent)):
            key = f"{layer.module}.fa_{name}.scale"
            found |= {key: scale.clone(), _twin(key): torch.zeros_like(scale, dtype=torch.int8)}
    return found


def save(
    path: Path, layers: Mapping[int, Layer], geometry: Geometry, model: str, weights: Path | None
) -> None:
    """Readers find the old file or the whole new one. `weights` is the folder of `model`."""
    metadata = {"format": "pt", _VERSION: VERSION, _MODEL: model}
    if weights is not None:
        metadata[_WEIGHTS] = json.dumps(checkpoint.fingerprints(weights))
    data = safetensors.torch.save(named_tensors(layers, geometry), metadata)
    draft = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise KvbatonError(f"cannot write {path} ({error.strerror}): choose another place") from None
    finally:
        draft.unlink(missing_ok=True)


def _is_scale(key: str) -> bool:
    return key.endswith(tuple(_SUFFIXES.values()))


def _twin(key: str) -> str:
    """A scale's key from its offset's, and the other way round."""
    if key.endswith("scale"):
        return key.removesuffix("scale") + "offset"
    return key.removesuffix("offset") + "scale" if key.endswith("offset") else key


def _described(folder: Path) -> set[int]:
    path = folder / DESCRIPTION
    keys = filter(_is_scale, checkpoint.read_json(path) if path.exists() else ())
    if not (numbers := {number for key in keys if (number := layer_number(key)) is not None}):
        raise KvbatonError(
            f"{folder} is a folder with no {DESCRIPTION} that lists scales: name a scale file, or {_CURE}"
        )
    return numbers


def _layers(
    found: Mapping[str, torch.Tensor], needed: set[int], geometry: Geometry, dtype: torch.dtype
) -> dict[int, Layer]:
    modules: dict[int, str] = {}
    for key in sorted(filter(_is_scale, found)):
        plane = next(plane for plane, suffix in _SUFFIXES.items() if key.endswith(suffix))
        module, number = key.removesuffix(_SUFFIXES[plane]), layer_number(key)
        if number is None or number >= geometry.layers + geometry.draft_layers:
            raise KvbatonError(f"{key!r:.200} is for none of this model's {geometry.layers} layers: {_CURE}")
        if plane not in geometry.shapes:
            cached = " and ".join(geometry.shapes)
            raise KvbatonError(f"layer {number} has a {plane} scale, but this model caches {cached}: {_CURE}")
        if modules.setdefault(number, module) != module:
            raise KvbatonError(f"layer {number} has scales under two names, {key!r:.200} among them: {_CURE}")
    layers = {}
    for number in sorted(needed | modules.keys()):
        module, scales = modules.get(number, ""), {}
        for plane, shape in geometry.shapes.items():
            key = module + _SUFFIXES[plane]
            name = f"layer {number}'s {plane} scale"
            scales[plane] = check(name, found.get(key), found.get(_twin(key)), shape, dtype)
        layers[number] = Layer(module, scales)
    return layers


def _check_weights(metadata: Mapping[str, str], actual: Mapping[int, str]) -> None:
    try:
        measured = dict(json.loads(metadata[_WEIGHTS]))
    except (TypeError, ValueError):
        raise KvbatonError(f"its {_WEIGHTS} is not a JSON object: {_CURE}") from None
    for number, digest in actual.items():
        if measured.get(str(number), digest) != digest:
            raise KvbatonError(
                f"layer {number}'s scales were measured on other weights, "
                f"those of {metadata.get(_MODEL, 'another model')!r:.200}: {_CURE}"
            )
