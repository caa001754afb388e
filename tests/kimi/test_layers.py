"""The portable layers on vLLM's real classes, but with no engine."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from kvbaton.errors import KvbatonError


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_kda_in_pieces_gives_the_output_and_the_state_that_transformers_does():
    from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention

    from kvbaton.plugins.kimi_k3.kda import recur

    query, key, value, gate = torch.randn(4, 70, 3, 16)
    log_decay, strength = -functional.softplus(gate - 3), torch.rand(70, 3)
    inputs = (x[None] for x in (query, key, value, log_decay, strength))
    expected, last = chunk_kimi_delta_attention(
        *inputs, output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    state = torch.zeros(3, 16, 16)
    pieces = zip(*(x.split([1, 67, 2]) for x in (query, key, value, log_decay.exp(), strength)), strict=True)
    torch.testing.assert_close(torch.cat([recur(*piece, state) for piece in pieces]), expected[0])
    torch.testing.assert_close(state, last[0].mT)  # vLLM keeps the value's channels first


def test_the_convolution_goes_on_from_pieces_shorter_than_its_window():
    from kvbaton.plugins.kimi_k3.kda import convolve

    rows, weight, history = torch.randn(9, 6), torch.randn(6, 4), torch.zeros(3, 6)
    expected = functional.silu(functional.conv1d(functional.pad(rows.T, (3, 0)), weight[:, None], groups=6))
    pieces = [convolve(piece, weight, history) for piece in rows.split([1, 2, 5, 1])]
    torch.testing.assert_close(torch.cat(pieces), expected.T)
    assert torch.equal(history, rows[-3:])


@pytest.mark.parametrize("metadata", [None, {"model.layers.2.self_attn.attn": object()}])
def test_kda_skips_a_warm_up_run_that_has_no_metadata_for_it(metadata):
    from vllm.forward_context import override_forward_context

    from kvbaton.plugins.kimi_k3.kda import DeltaAttention

    layer, output = SimpleNamespace(prefix="model.layers.0.self_attn"), torch.full((1, 5, 2, 8), torch.nan)
    with override_forward_context(SimpleNamespace(attn_metadata=metadata)):
        DeltaAttention._forward(layer, *[torch.empty(0)] * 4, output)
    assert not output.any()


def test_mla_attends_to_cached_context_in_scattered_blocks_whose_other_rows_are_poisoned():
    from kvbaton.plugins.kimi_k3.backend import LatentBuilder, LatentImpl

    impl, size = LatentImpl(scale=0.3, kv_lora_rank=8), 96
    cache = torch.full((9, 2, size, 12), torch.nan)[:, :1]  # with gaps between its pages
    tables, lengths, queries = torch.tensor([[7, 2, 5], [3, 0, 0]]), [250, 40], [150, 1]
    contexts = [torch.randn(length, 12) for length in lengths]
    for table, rows in zip(tables, contexts, strict=True):
        slots = (table[:, None] * size + torch.arange(size)).flatten()[: len(rows)]
        rows, slots = functional.pad(rows, (0, 0, 0, 1)), functional.pad(slots, (0, 1), value=-1)
        impl.do_kv_cache_update(rows[:, :8], rows[:, None, 8:], cache, slots, "auto", torch.ones(()))
    assert cache.isfinite().all(-1).sum() == sum(lengths)

    batch = SimpleNamespace(
        query_start_loc=torch.tensor([0, 150, 151]), seq_lens=torch.tensor(lengths), block_table_tensor=tables
    )
    step = LatentBuilder(SimpleNamespace(block_size=size), [], None, "cpu").build(0, batch)
    query = torch.randn(151, 2, 12)
    output = impl.forward_mqa(query, cache[:, 0], step, None)[0]
    for asked, got, rows in zip(query.split(queries), output.split(queries), contexts, strict=True):
        seen = torch.ones(len(rows), len(rows), dtype=torch.bool).tril()[-len(asked) :]
        expected = functional.scaled_dot_product_attention(
            asked.transpose(0, 1), rows[None], rows[None, :, :8], seen, scale=0.3
        )
        torch.testing.assert_close(got, expected.transpose(0, 1))


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (["weight"], "lacks 1 of the weights .* bias among them"),
        (["weight", "bias", "model.layers.4.gate"], "has model.layers.4.gate, which"),
    ],
)
def test_a_checkpoint_that_differs_from_its_config_is_refused_with_a_tensors_name(stored, message):
    from kvbaton.plugins.kimi_k3.weights import load

    with pytest.raises(KvbatonError, match=message):
        load(
            torch.nn.LayerNorm(2),
            SimpleNamespace(num_hidden_layers=5),
            [(name, torch.ones(2)) for name in stored],
        )


def test_an_accelerator_keeps_the_engines_own_model(monkeypatch):
    from vllm import ModelRegistry

    from kvbaton.plugins.kimi_k3 import register

    monkeypatch.setattr("vllm.platforms.current_platform.is_cpu", lambda: False)
    monkeypatch.setattr(ModelRegistry, "models", {})
    register()
    assert not ModelRegistry.models
