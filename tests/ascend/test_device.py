"""The stand-in is as strict as torch_npu, and tiles as vllm-ascend does."""

import pytest
import torch
import torch_npu


def test_a_call_that_torch_npu_would_reject_is_rejected():
    x = torch.ones(2, 4)
    with pytest.raises(RuntimeError, match="zero_points"):
        torch_npu.npu_quantize(x, x[0])
    with pytest.raises(AttributeError, match="npu_quantise"):
        torch_npu.npu_quantise(x, x[0], None, torch.qint8, -1, False)


@pytest.mark.usefixtures("vllm_ascend")
@pytest.mark.parametrize(("dtype", "tile", "offset"), [(torch.bfloat16, 16, 8278), (torch.int8, 32, 8358)])
def test_an_nz_write_puts_a_channel_where_the_attention_operator_reads_it(dtype, tile, offset):
    """Token 5, channel 70, in a block of 128 tokens: (70 // tile * 128 + 5) * tile + 70 % tile."""
    row = torch.zeros(1, 1, 128, dtype=dtype)
    row[0, 0, 70] = 1
    keys, values = torch.zeros(2, 2, 1, 128 // tile, 128, tile, dtype=dtype)
    torch_npu.npu_scatter_pa_kv_cache(row, row, keys, values, torch.tensor([128 + 5]))
    assert not keys[0].any()
    assert keys[1].flatten().nonzero().tolist() == [[offset]]
