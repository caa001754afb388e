"""CPU bodies for the operators that only kvbaton's kernels call here. They follow torch_npu's documentation,
and refuse what a device might get wrong without saying so."""

import torch

from tests.ascend import device, operators  # noqa: F401  (installs the device)


@device.body("npu_gather_pa_kv_cache")
def gather(key_cache, value_cache, block_tables, seq_lens, key, value, *, seq_offset=None):
    assert {block_tables.dtype, seq_lens.dtype, seq_offset.dtype} == {torch.int32}
    assert block_tables.shape[:1] == seq_lens.shape == seq_offset.shape
    assert not seq_offset.any()
    assert key.dtype == value.dtype
    for cache, rows in ((key_cache, key), (value_cache, value)):
        assert (cache.dim(), cache.dtype) == (4, rows.dtype)
        sequences = [
            cache[table.long()].flatten(0, 1)[:n] for table, n in zip(block_tables, seq_lens, strict=True)
        ]
        assert rows.shape == torch.cat(sequences).shape
        rows.copy_(torch.cat(sequences))


@device.body("npu_scatter_nd_update_")
def scatter_rows(target, indices, updates):
    assert (indices.dim(), indices.shape[1], updates.dtype) == (2, 1, target.dtype)
    assert updates.shape == (len(indices), *target.shape[1:])
    assert len(indices.unique()) == len(indices)
    return target.index_copy_(0, indices[:, 0].long(), updates)
