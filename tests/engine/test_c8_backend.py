"""What the C8 attention backend accepts, on vLLM's real classes but with no engine."""

from types import SimpleNamespace

import pytest
import torch

from kvbaton.errors import KvbatonError
from kvbaton.spec.cache import SCALES_VARIABLE

LAYER = {
    "num_heads": 4,
    "head_size": 64,
    "scale": 0.125,
    "num_kv_heads": 2,
    "alibi_slopes": None,
    "sliding_window": None,
    "kv_cache_dtype": "auto",
    "sinks": None,
}


def spec(kind="FullAttentionSpec", dtype=torch.bfloat16, **fields):
    from vllm.v1 import kv_cache_interface

    return getattr(kv_cache_interface, kind)(
        block_size=128, num_kv_heads=2, head_size=64, dtype=dtype, **fields
    )


@pytest.fixture
def backends(monkeypatch):
    """vLLM's backends after the plugin has run, given the variable's value."""
    from vllm.v1.attention.backends import registry

    from kvbaton.plugins.c8 import register

    def registered(value):
        monkeypatch.setattr(registry, "_ATTN_OVERRIDES", {})
        monkeypatch.setenv(SCALES_VARIABLE, value)
        register()
        return registry.AttentionBackendEnum

    return registered


def test_an_engine_without_scales_keeps_vllms_backend(backends):
    assert backends("").CPU_ATTN.get_path().startswith("vllm.")


def test_with_scales_a_page_is_half_the_size(backends):
    int8 = backends("scales").CPU_ATTN.get_class().customize_spec(spec())
    assert (int8.dtype, 2 * int8.page_size_bytes) == (torch.int8, spec().page_size_bytes)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"sliding_window": 256}, "sliding-window"),
        ({"alibi_slopes": [0.5] * 4}, "ALiBi"),
        ({"logits_soft_cap": 50.0}, "soft cap"),
        ({"sinks": torch.zeros(4)}, "sinks"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype fp8"),
        ({"attn_type": "encoder_only"}, "encoder_only attention"),
        ({"kv_sharing_target_layer_name": "layers.0.attn"}, "shared between layers"),
        ({"head_size": 72}, "72 channels"),
    ],
)
def test_attention_that_it_does_not_compute_is_refused_by_name(backends, change, name):
    impl = backends("scales").CPU_ATTN.get_class().get_impl_cls()
    # vLLM's `__new__` wants process groups.
    object.__new__(impl).__init__(**LAYER)
    with pytest.raises(KvbatonError, match=f"{name}.*--decode-kv-cache"):
        object.__new__(impl).__init__(**LAYER | change)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"kind": "ChunkedLocalAttentionSpec", "attention_chunk_size": 64}, "chunked local"),
        ({"non_causal": True}, "non-causal"),
        ({"head_size_v": 32}, "values of 32"),
    ],
)
def test_a_cache_that_it_cannot_hold_is_refused_by_name(backends, fields, name):
    with pytest.raises(KvbatonError, match=name):
        backends("scales").CPU_ATTN.get_class().customize_spec(spec(**fields))


@pytest.mark.parametrize("backend", ["CPU_MLA", "AMX_MLA"])
def test_mla_is_refused_and_not_left_in_floats(backends, backend):
    with pytest.raises(KvbatonError, match="MLA"):
        backends("scales")[backend].get_class().get_name()


@pytest.mark.parametrize(
    ("role", "dtype", "cure"),
    [("decode", torch.float32, "VLLM_PLUGINS"), ("prefill", torch.int8, "unset it")],
)
def test_scales_with_a_float_decode_or_on_prefill_stop_the_worker(monkeypatch, role, dtype, cure):
    from kvbaton.engine.platforms.cpu import Cpu

    monkeypatch.setenv(SCALES_VARIABLE, "scales")
    Cpu(SimpleNamespace(speculative_config=None), "decode").check({"layers.3": spec(dtype=torch.int8)})
    with pytest.raises(KvbatonError, match=cure):
        Cpu(SimpleNamespace(speculative_config=None), role).check({"layers.3": spec(dtype=dtype)})
