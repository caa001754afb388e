"""Which steps each role runs, under vllm-ascend's own schedulers."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from kvbaton.decode_worker import room
from tests.ascend import checkpoints

OFF = '"recompute_scheduler_enable": false'


@pytest.fixture(scope="module")
def engines(handover, tmp_path_factory):
    model = checkpoints.make(tmp_path_factory.mktemp("model") / "tiny", "grouped", c8=True)
    with (
        contextlib.closing(handover.start(model, "prefill")) as prefill,
        contextlib.closing(handover.start(model, "decode")) as decode,
    ):
        yield prefill, decode


def one_token_step(rank, implementation):
    """Whether it writes the token's row, and whether it attends."""
    from vllm_ascend.attention.attention_v1 import AscendAttentionState, AscendMetadata

    name, parts = next(iter(rank.caches.items()))
    layer, rows = rank.layers[name], torch.ones(1, 8, 64, dtype=torch.bfloat16)
    step = AscendMetadata(attn_state=AscendAttentionState.DecodeOnly, num_actual_tokens=1)
    step.slot_mapping, query = torch.tensor([128], dtype=torch.int32), torch.ones(1, 48, 64)
    parts[0][1] = 0
    impl = object.__new__(implementation)
    vars(impl).update(vars(layer.impl), forward_impl=mock.Mock(return_value=query))
    with rank.entered():
        impl.forward(layer, query, rows, rows, parts, step, torch.empty_like(query))
    return bool(parts[0][1, 0].all()), impl.forward_impl.called


def test_prefill_computes_a_step_of_one_token_that_vllm_ascends_c8_class_skips(engines):
    from vllm_ascend.attention.attention_v1 import AscendC8AttentionBackendImpl

    (rank,) = engines[0].ranks
    assert one_token_step(rank, AscendC8AttentionBackendImpl) == (False, False)
    (ours,) = {type(rank.layers[name].impl) for name in rank.caches}
    assert one_token_step(rank, ours) == (True, True)
    assert engines[0].descriptor.runs_whole


@pytest.mark.parametrize("tokens", [1, 300])
def test_decode_fails_a_whole_request_without_computing_it(handover, engines, tokens):
    decode, request = engines[1], f"whole-{tokens}"
    assert not decode.descriptor.runs_whole
    decode.add(request, [5] * tokens, 4)
    handover.run(decode, done=lambda: decode.finished(request))
    assert str(decode.outputs[request].finish_reason) == "error"
    assert request not in decode.tables


def test_prompt_logprobs_do_not_slip_past_the_refusal_under_vllms_own_scheduler(handover, tmp_path):
    model = checkpoints.make(tmp_path / "tiny", "grouped", c8=True)
    flags = ["--additional-config", f"{{{OFF}}}"]
    with contextlib.closing(handover.start(model, "decode", flags=flags)) as decode:
        decode.add("scored", [5] * 300, 4, prompt_logprobs=1)
        handover.run(decode, done=lambda: decode.finished("scored"))
    assert str(decode.outputs["scored"].finish_reason) == "error"
    assert "scored" not in decode.tables


def test_a_preempted_request_ends_as_recomputed(handover, engines, monkeypatch):
    """Two prompts fill their blocks, and one block is left for both of them to grow into."""
    monkeypatch.setattr(room, "HEADROOM_TOKENS", 0)  # or the second would wait for room
    prefill, decode = engines
    held = decode.blocks.get_new_blocks(decode.blocks.get_num_free_blocks() - 5)
    rows = handover.random_rows(prefill, 230)
    requests = [handover.begin(prefill, decode, rows, max_tokens=100) for _ in range(2)]
    handover.run(prefill, decode, done=lambda: all(map(decode.finished, requests)))
    decode.blocks.free_blocks(held)
    assert {decode.outputs[request].stop_reason for request in requests} == {None, "recomputed"}
    assert {count for request, _, count in decode.steps if request in requests} == {1}


@pytest.mark.parametrize(
    ("attention", "c8", "settings", "expected"),
    [
        ("grouped", False, "", False),
        ("grouped", False, OFF, True),
        ("grouped", True, OFF, False),
        ("latent", False, OFF, False),
        ("latent", False, f'{OFF}, "mlapo_keep_prefill_weights": true', True),
        ("latent", False, f'{OFF}, "mlapo_keep_prefill_weights": true, "enable_kv_nz": true', False),
        ("latent", True, f'{OFF}, "mlapo_keep_prefill_weights": true', False),
    ],
)
def test_decode_runs_whole_requests_only_if_asked_and_able(
    handover, tmp_path, attention, c8, settings, expected
):
    from kvbaton.engine.platforms import platform_of
    from tests.ascend.engine import configure

    model = checkpoints.make(tmp_path / "tiny", attention, c8=c8)
    plan = handover.command(model, "decode", flags=["--additional-config", f"{{{settings}}}"])
    assert platform_of(configure(plan.argv, plan.env), "decode").runs_whole == expected


def test_an_int8_latent_arrives_as_vllm_ascends_own_connector_would_send_it(handover, tmp_path):
    """Its `save_kv_layer` gathers, quantizes and tiles the same cache. Ours runs in a MultiConnector."""
    from vllm_ascend.distributed.kv_transfer.kv_p2p import mooncake_layerwise_connector as theirs

    model = checkpoints.make(tmp_path / "tiny", "latent", c8=True)
    pool = {
        "extraConnectors": [{"name": "ExampleConnector", "config": {"shared_storage_path": str(tmp_path)}}]
    }
    with (
        contextlib.closing(handover.start(model, "prefill")) as prefill,
        contextlib.closing(handover.start(model, "decode", decode=pool)) as decode,
    ):
        tables = handover.hand_over(prefill, decode, handover.random_rows(prefill))
    (source,), (sources,) = prefill.ranks, prefill.tables.values()
    blocks, table = (next(iter(some.values()))[:2] for some in (tables, sources))
    worker = mock.Mock(vllm_config=source.vllm_config, block_size=[128], pd_head_ratio=1, current_layer=0)
    worker.configure_mock(total_layers=checkpoints.LAYERS, enable_c8_quant=False, enable_kv_quant=True)
    worker.configure_mock(sparse_sfa_c8_layers=(), k_buffer=torch.empty(0), _cache_write_events=[None, None])
    worker.index_to_name = [[name] for name in source.caches]
    worker.layer_metadata = dict.fromkeys(source.caches, SimpleNamespace(tensor_group_idx=[0]))
    worker.get_nz_cache = theirs.MooncakeLayerwiseConnectorWorker.get_nz_cache.__get__(worker)
    task = mock.Mock(group_num_tokens=[256], group_block_table=[table[None].int()])
    task.group_block_len_tensor, task.group_seq_start_tensor = torch.tensor(
        [[[256]], [[0]]], dtype=torch.int32
    )
    step = SimpleNamespace(send_task=task, requests={"request": SimpleNamespace(local_block_ids=[])})
    for name, parts in source.caches.items():
        theirs.MooncakeLayerwiseConnectorWorker.save_kv_layer(worker, name, parts, None, step)
        (sent,) = worker.kv_send_layer_thread.send_queue.put.call_args.args
        latent, rope = decode.ranks[0].caches[name]
        assert (latent.dtype, rope.dtype) == (torch.int8, torch.bfloat16)
        assert torch.equal(latent[blocks].flatten(), sent.k_quant_cache.flatten())
        assert torch.equal(rope[blocks].flatten(), sent.v_quant_cache.flatten())
