"""CPU bodies for the operators with which vllm-ascend loads a model and writes its cache.

They follow torch_npu's documentation. NZ is vllm-ascend's own `trans_nd_to_nz`, and no formula of ours.
"""

import torch

from tests.ascend import device

device.install()

_QINT8 = 12  # as the dispatcher passes a dtype


@device.body("npu_format_cast")
def format_cast(x, acl_format, **dtypes):
    return x.clone()


@device.body("npu_quantize")
def quantize(x, scales, zero_points, dtype, axis=1, div_mode=True):
    """In float32. The documentation gives the formula and not its precision."""
    assert (dtype, axis, div_mode) == (_QINT8, -1, False)
    assert scales.dtype in (x.dtype, torch.float32)
    assert scales.numel() in (1, x.shape[-1])
    offset = 0 if zero_points is None else zero_points.float()
    return (x.float() * scales.float() + offset).round().clamp(-128, 127).to(torch.int8)


@device.body("npu_scatter_pa_kv_cache")
def scatter(key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"):
    """`Norm` caches are [block, token, head, channel]. NZ ones end in [token, channel of a tile]."""
    assert cache_mode in ("Norm", "PA_NZ")
    for rows, cache in ((key, key_cache), (value, value_cache)):
        (_write_nd if cache_mode == "Norm" else _write_nz)(rows, cache, slot_mapping)


def _scatter_heads_first(key, value, key_cache, value_cache, slot_mapping, *, cache_mode, scatter_mode):
    assert (cache_mode, scatter_mode) == ("Norm", "NHSD")
    for rows, cache in ((key, key_cache), (value, value_cache)):
        _write_nd(rows, cache.transpose(1, 2), slot_mapping)


# One of vllm-ascend's own, whose schema is compiled into a library that needs CANN.
_own = torch.library.Library("_C_ascend", "FRAGMENT")
_own.define(
    "npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor slot_mapping, *, str cache_mode, str scatter_mode) -> ()"
)
_own.impl("npu_scatter_pa_kv_cache", _scatter_heads_first, "CPU")


def _write_nd(rows, cache, slots):
    assert rows.dtype == cache.dtype
    assert rows.shape[1:] == cache.shape[2:]
    assert slots.dtype in (torch.int32, torch.int64)
    slots, kept = slots.long(), slots >= 0
    cache[slots[kept] // cache.shape[1], slots[kept] % cache.shape[1]] = rows[kept]


def _write_nz(rows, cache, slots):
    from vllm_ascend.utils import trans_nd_to_nz

    assert rows.dtype == cache.dtype
    assert cache.shape[-1] * cache.element_size() == 32
    size, slots = cache.shape[-2], slots.long()
    for block in (slots[slots >= 0] // size).unique().tolist():
        here = slots // size == block
        new, written = rows.new_zeros(2, size, rows[0].numel())
        new[slots[here] % size], written[slots[here] % size] = rows[here].flatten(1), 1
        new, written = (trans_nd_to_nz(part).reshape(cache.shape[1:]) for part in (new, written))
        cache[block] = torch.where(written != 0, new, cache[block])
