"""The planes of a gated delta net's or KDA's recurrent state, which every platform shapes alike.

A block holds a convolution's last inputs, with this rank's channels of Q, K and V side by side, and then a
matrix for each of its value heads.
"""

from typing import Any

import torch
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from kvbaton.engine.platforms.base import Found, Layer, cannot_carry
from kvbaton.kernels.wire import Lines, Pages

_DELTA_RULES = ("GDN_ATTN", "KDA")


def other_state(spec: Any) -> str | None:
    """The kind of recurrent state, if it is not one that we can share out by head."""
    kind = getattr(spec.mamba_type, "name", spec.mamba_type).upper()
    if not kind.startswith(_DELTA_RULES) or getattr(spec, "tp_replicated", False):
        return f"recurrent state of the kind {kind}"
    if len(spec.shapes) > 2 and len(spec.shapes[0]) == 2 and len(spec.shapes[1]) == 3:
        return "recurrent state with records of its drafts (--use-replayssm)"
    if [len(shape) for shape in spec.shapes] != [2, 3]:
        return f"recurrent state shaped {spec.shapes}"
    return None


def state_planes(layer: Layer, ranks: int, model: Any) -> list[Found]:
    conv, matrices = layer.module.kv_cache
    if is_conv_state_dim_first():
        conv = conv.transpose(1, 2)
    # Speculation adds rows after these, which hold nothing between steps of a prompt.
    rows = _kernel_size(layer, model.hf_text_config) - 1
    _, heads, value_width, key_width = matrices.shape
    keys, odd = divmod(conv.shape[2] - heads * value_width, 2 * key_width)
    if odd or keys < 1 or conv.shape[1] < rows:
        raise cannot_carry(layer.name, f"recurrent state shaped {layer.spec.shapes}")
    segments = conv[:, :rows].split([keys * key_width, keys * key_width, heads * value_width], dim=2)
    parts = {
        f"conv {name}": segment.unflatten(2, (count, -1)).transpose(1, 2)
        for name, segment, count in zip("QKV", segments, (keys, keys, heads), strict=True)
    }
    return [_found(name, part, ranks) for name, part in {**parts, "state": matrices}.items()]


def _found(name: str, part: torch.Tensor, ranks: int) -> Found:
    """From [block, head, row, channel]."""
    return Found(name, part.shape[1] * ranks, Pages(part[:, :, None, :, None], Lines.TOKEN), exact=True)


def _kernel_size(layer: Layer, config: Any) -> int:
    kimi = getattr(config, "linear_attn_config", None) or {}
    size = kimi.get("short_conv_kernel_size") or getattr(config, "linear_conv_kernel_dim", None)
    if not size:
        raise cannot_carry(layer.name, "recurrent state whose convolution has no size in the model's config")
    return int(size)
