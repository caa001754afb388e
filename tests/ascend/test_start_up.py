"""What an Ascend engine refuses as it starts."""

from unittest import mock

import pytest
import torch

from kvbaton.errors import KvbatonError
from tests.ascend import checkpoints
from tests.ascend.checkpoints import without

SECOND = checkpoints.module(1)
KV_NZ = ("--additional-config", '{"enable_kv_nz": true}')
UNCHUNKED = ("--no-enable-prefix-caching", "--no-enable-chunked-prefill", "--max-num-batched-tokens=2048")
NGRAM = (
    "--speculative-config",
    '{"method": "ngram_gpu", "num_speculative_tokens": 1, "prompt_lookup_max": 2}',
)


@pytest.fixture
def start(handover, tmp_path):
    """Starts an engine on a new checkpoint. The command line's own check of the scales is left out."""
    started = []

    def start(attention, role="decode", flags=(), fields=None, **checkpoint):
        model = checkpoints.make(tmp_path / f"tiny-{len(started)}", attention, **{"c8": True, **checkpoint})
        started.append(handover.start(model, role, flags=flags, **(fields or {})))
        return started[-1]

    yield start
    for engine in started:
        engine.close()


def setting(key, value):
    def edit(tensors, description):
        tensors[f"{SECOND}.{key}"].view(-1)[-1] = value

    return edit


def halved(tensors, description):
    key = f"{SECOND}.k_proj.kv_cache_scale"
    tensors[key] = tensors[key][:256].clone()


@pytest.mark.parametrize(
    ("attention", "edit", "reason"),
    [
        ("grouped", setting("k_proj.kv_cache_scale", 0), "K scale of .* is 0 at head 7, channel 63"),
        ("grouped", setting("v_proj.kv_cache_scale", torch.nan), "V scale of .* is nan"),
        ("grouped", setting("v_proj.kv_cache_offset", 3), "V scale of .* an offset of 3"),
        ("grouped", halved, r"K scale of .* has the shape \[256\], but this model has 8 heads of 64"),
        ("grouped", without("v_proj.kv_cache"), "V scale of .* is missing"),
        ("latent", setting("fa_k.scale", torch.inf), "latent scale of .* is inf"),
        ("latent", setting("fa_k.offset", -2), "latent scale of .* an offset of -2"),
    ],
)
def test_bad_scales_are_refused_by_layer(start, attention, edit, reason):
    with pytest.raises(KvbatonError, match=reason) as refusal:
        start(attention, edit=edit)
    assert SECOND in str(refusal.value)


@pytest.mark.parametrize(
    ("attention", "role", "flags", "checkpoint", "reason"),
    [
        ("grouped", "decode", ("--block-size=48", *UNCHUNKED), {}, "blocks of 48 tokens, which NZ cannot"),
        ("latent", "decode", ("--block-size=72", *UNCHUNKED, *KV_NZ), {"c8": False}, "tiles of 16"),
        ("grouped", "decode", (), {"head_dim": 80}, "heads of 80 channels, which NZ cannot"),
        ("grouped", "prefill", ("--kv-cache-dtype=int8",), {}, "prefill must keep a float cache"),
        ("latent", "prefill", ("--kv-cache-dtype=int8",), {}, "prefill must keep a float cache"),
        ("latent", "decode", ("--kv-cache-dtype=auto",), {}, "has stayed in floats"),
        ("grouped", "decode", ("--kv-cache-dtype=auto",), {}, "graphs would read it as floats"),
        ("grouped", "decode", NGRAM, {}, "skips attention in a speculative step"),
        ("latent", "decode", ("--max-num-seqs=1025", *UNCHUNKED), {}, "--max-num-seqs 1024 or fewer"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_layer(
    start, attention, role, flags, checkpoint, reason
):
    with pytest.raises(KvbatonError, match=rf"^{checkpoints.module(0)}\.attn .*{reason}"):
        start(attention, role, flags, **checkpoint)


def test_layers_that_share_their_memory_are_refused(start):
    """As a layer-wise pool makes them: by the end of a step, only the last layer's rows would be there."""
    from tests.ascend.engine import attn_utils

    allocate = attn_utils.init_kv_cache

    def shared(*args):
        caches = allocate(*args)
        return dict.fromkeys(caches, next(iter(caches.values())))

    with (
        mock.patch.object(attn_utils, "init_kv_cache", shared),
        pytest.raises(KvbatonError, match="takes turns"),
    ):
        start("latent", "prefill")


@pytest.mark.usefixtures("handover")
def test_the_limit_on_an_int8_latents_steps_is_vllm_ascends():
    from vllm_ascend.attention.mla_v1 import MLAPO_MAX_SUPPORTED_TOKENS

    from kvbaton.engine.platforms.ascend_rules import FUSED_MLA_TOKENS

    assert FUSED_MLA_TOKENS == MLAPO_MAX_SUPPORTED_TOKENS


@pytest.mark.parametrize("attention", ["grouped", "latent"])
def test_an_int8_layer_with_no_scales_is_refused(start, attention):
    """With this flag given, kvbaton does not add the one that would keep the layer in floats."""
    with pytest.raises(KvbatonError, match=f"{SECOND}.attn is int8, but the checkpoint lists no scales"):
        start(attention, flags=["--kv-cache-dtype=int8"], edit=without("kv_cache", ".fa_", described=False))


@pytest.mark.parametrize("attention", ["grouped", "latent"])
def test_an_int8_decode_that_is_also_a_producer_is_refused(start, tmp_path, attention):
    pool = {"name": "ExampleConnector", "kvRole": "kv_both", "config": {"shared_storage_path": str(tmp_path)}}
    with pytest.raises(KvbatonError, match="remove kvRole"):
        start(attention, fields={"decode": {"extraConnectors": [pool]}})


def test_a_float_cache_can_be_chosen_over_fa_quant(start):
    engine = start("latent", flags=["--kv-cache-dtype=bfloat16"])
    assert engine.descriptor.dtype == "bfloat16"


@pytest.mark.parametrize("change", ["tiles", "rounding"])
def test_the_proof_stops_an_engine_that_writes_c8_in_another_way(start, change):
    from vllm_ascend.attention.attention_v1 import AscendC8AttentionBackendImpl as Theirs

    from kvbaton.engine.platforms import ascend
    from kvbaton.kv_transfer.layout import TOKEN_MAJOR

    quantize = Theirs._quantize_kv_to_int8
    changes = {
        "tiles": mock.patch.object(ascend, "nz", return_value=TOKEN_MAJOR),
        "rounding": mock.patch.object(
            Theirs, "_quantize_kv_to_int8", lambda self, k, v, *rest: quantize(self, k.float(), v, *rest)
        ),
    }
    with changes[change], pytest.raises(KvbatonError, match=r"the layout of K in model\.layers\.0"):
        start("grouped")
