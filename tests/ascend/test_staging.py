"""The staging benchmark's account of upstream, against upstream's own allocation."""

from types import SimpleNamespace

import torch

from benchmarks.staging import BLOCK, LATENT, ROPE, TOKENS, upstream_bytes


def test_the_formula_gives_what_upstream_allocates(vllm_ascend):
    from vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake_layerwise_connector import (
        MooncakeLayerwiseConnectorWorker,
    )

    worker = SimpleNamespace(
        pd_head_ratio=1,
        enable_kv_quant=True,
        enable_c8_quant=False,
        engine=SimpleNamespace(register_memory=lambda address, size: 0),
    )
    blocks = -(-TOKENS // BLOCK)
    layer = [torch.empty(blocks, BLOCK, 1, width, dtype=torch.bfloat16) for width in (LATENT, ROPE)]
    MooncakeLayerwiseConnectorWorker.create_kv_buffer(worker, layer)
    allocated = sum(buffer.untyped_storage().nbytes() for buffer in (worker.k_buffer, worker.v_buffer))
    assert allocated == upstream_bytes(TOKENS)
