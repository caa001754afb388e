"""What a worker checks before it serves, on vLLM's real classes and cache operator but with no engine."""

from types import SimpleNamespace

import pytest
import torch

from kvbaton.engine.identity import prompt_of, sample_weights, settings_of
from kvbaton.engine.proof import prove_layout
from kvbaton.errors import KvbatonError
from kvbaton.kernels.cpu import CpuKernels
from kvbaton.kernels.wire import Lines, Pages
from kvbaton.kv_transfer.layout import AMX_KEYS, AMX_VALUES, CHANNEL_MAJOR, CPU_LAYOUTS, TOKEN_MAJOR
from kvbaton.kv_transfer.planes import Shard
from kvbaton.kv_transfer.rank import Cache
from kvbaton.protocol.descriptor import difference
from tests.kv_transfer.caches import WIDTH, planes


def prove(layouts):
    from vllm import _custom_ops

    memory = torch.zeros(5, 2, 2, 64 * WIDTH)
    pages = [Pages(layouts[lines].view(memory[:, :, lines], 64), lines) for lines in Lines]

    def write(layer, rows, slots):
        halves = memory.view(5, 2, 128, WIDTH).chunk(2, dim=2)
        _custom_ops.cpu_attn_reshape_and_cache(*rows, *halves, slots, "vec")
        return True

    prove_layout(Cache(Shard(planes(2, layers=1), 0, 1), pages, CpuKernels(pages)), write, memory.dtype)
    return memory


def test_the_right_layout_is_proved_and_leaves_no_markers():
    assert not prove(CPU_LAYOUTS["vec"]).any()


@pytest.mark.parametrize(
    ("layouts", "plane"),
    [((TOKEN_MAJOR, TOKEN_MAJOR), "K"), ((AMX_KEYS, AMX_VALUES), "K"), ((CHANNEL_MAJOR, AMX_VALUES), "V")],
)
def test_a_layout_of_the_right_shape_but_the_wrong_order_is_named(layouts, plane):
    with pytest.raises(KvbatonError, match=f"layout of {plane} in layer0"):
        prove(layouts)


def check(kind="FullAttentionSpec", cache_dtype="auto", parallel=None, **fields):
    from vllm.v1 import kv_cache_interface as interface

    from kvbaton.engine.discovery import check_supported
    from kvbaton.engine.platforms import platform_of

    if kind != "MambaSpec":
        fields = {"num_kv_heads": 1, "head_size": 64, "dtype": torch.float32, **fields}
    spec = getattr(interface, kind)(block_size=128, **fields)
    sizes = dict.fromkeys(["pipeline", "data", "decode_context", "prefill_context"], 1) | (parallel or {})
    config = SimpleNamespace(
        parallel_config=SimpleNamespace(**{f"{name}_parallel_size": size for name, size in sizes.items()}),
        device_config=SimpleNamespace(device_type="cpu"),
        cache_config=SimpleNamespace(cache_dtype=cache_dtype),
        speculative_config=None,
    )
    caches = interface.KVCacheConfig(8, [], [interface.KVCacheGroupSpec(["layers.3"], spec)])
    check_supported(platform_of(config, "decode"), caches)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"kind": "MLAAttentionSpec", "tokens_per_state": 4}, r"layers\.3 .* DeepSeek V4"),
        ({"kind": "SlidingWindowMLASpec", "sliding_window": 128}, "DeepSeek V4"),
        ({"kind": "CircularBufferSpec"}, "DeepSeek V4"),
        ({"kind": "ChunkedLocalAttentionSpec", "attention_chunk_size": 256}, "chunked local"),
        ({"kind": "HiddenStateCacheSpec"}, "hidden states"),
        (
            {"kind": "MambaSpec", "shapes": ((4,),), "dtypes": (torch.float32,)},
            "recurrent state of the kind MAMBA2",
        ),
        ({"kind": "SinkFullAttentionSpec"}, "SinkFullAttentionSpec"),
        ({"dtype": torch.uint8, "cache_dtype": "int8_per_token_head"}, r"cache \(int8_per_token_head\)"),
        ({"parallel": {"decode_context": 2}}, "decode_context_parallel_size is 2.* to upstream"),
        ({"parallel": {"prefill_context": 2}}, "prefill_context_parallel_size is 2.* to upstream"),
    ],
)
def test_what_cannot_be_carried_is_refused_by_name(arguments, name):
    check()
    with pytest.raises(KvbatonError, match=name):
        check(**arguments)


def test_all_that_kv_depends_on_is_in_a_requests_digest():
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
    from vllm.v1.request import Request

    def digest(tokens=(1, 2, 3), **fields):
        return prompt_of(Request("id", list(tokens), SamplingParams(), None, **fields))

    def image(name):
        return [MultiModalFeatureSpec(None, "image", name, PlaceholderRange(0, 2))]

    assert difference(digest(), digest(priority=5)) is None
    for field, one, other in [
        ("tokens", digest(), digest((1, 2, 4))),
        ("salt", digest(), digest(cache_salt="tenant")),
        ("adapter", digest(), digest(lora_request=LoRARequest("sql", 1, "folder"))),
        ("media", digest(mm_features=image("cat")), digest(mm_features=image("dog"))),
        ("media", digest(prompt_embeds=torch.zeros(3, 4)), digest(prompt_embeds=torch.ones(3, 4))),
    ]:
        assert difference(one, other).startswith(f"{field} differs")


def test_the_maximum_length_matters_only_where_it_changes_the_rope():
    def digest(length, **rope):
        config = SimpleNamespace(rope_parameters=rope)
        return settings_of(SimpleNamespace(hf_text_config=config, quantization=None, max_model_len=length))

    long = {"rope_type": "longrope", "original_max_position_embeddings": 4096}
    assert digest(2048, rope_theta=1e4) == digest(8192, rope_theta=1e4) != digest(8192, rope_theta=1e6)
    assert digest(2048, **long) == digest(4096, **long) != digest(8192, **long)


def test_weights_are_known_by_content_and_a_hundredth_of_it_changed_shows(tmp_path):
    weights = bytearray(8 << 20)
    for name in ("a", "copy"):
        (tmp_path / name).write_bytes(weights)
    weights[5_000_000:5_080_000] = b"\x01" * 80_000
    (tmp_path / "tuned").write_bytes(weights)
    first, copy, tuned = (sample_weights([tmp_path / name]) for name in ("a", "copy", "tuned"))
    assert first == copy != tuned


def test_a_cut_prompt_loses_its_end_in_every_field_that_a_runner_reads():
    from vllm import SamplingParams
    from vllm.v1.request import Request

    from kvbaton.engine.versions import cut_prompt

    mixed = {"prompt_embeds": torch.zeros(4, 8), "prompt_is_token_ids": [True, False, False, True]}
    request = Request("id", [1, 0, 0, 2], SamplingParams(), None, **mixed)
    cut_prompt(request, 3, None, None)
    fields = ("prompt_token_ids", "all_token_ids", *mixed)
    assert {request.num_tokens, request.num_prompt_tokens, *(len(getattr(request, f)) for f in fields)} == {3}


def test_decode_has_no_layer_hook_so_vllm_may_capture_its_whole_forward_pass():
    from kvbaton.decode_worker.connector import DecodeConnector

    # For a connector that says yes, vLLM turns FULL_DECODE_ONLY into piecewise graphs.
    assert not DecodeConnector.requires_piecewise_for_cudagraph({})
    assert not {"start_load_kv", "wait_for_layer_load", "save_kv_layer"} & vars(DecodeConnector).keys()


def drafts(method, numbers, layers=2):
    """Which attention layers, made in the order of these numbers, count as a drafter's."""
    from kvbaton.engine import discovery

    names = dict.fromkeys(f"model.layers.{number}.attn{index}" for index, number in enumerate(numbers))
    config = SimpleNamespace(
        speculative_config=SimpleNamespace(method=method),
        model_config=SimpleNamespace(get_total_num_hidden_layers=lambda: layers),
        parallel_config=SimpleNamespace(tensor_parallel_size=1),
        compilation_config=SimpleNamespace(static_forward_context=names),
    )
    stated = dict.fromkeys(names, SimpleNamespace(spec=SimpleNamespace(num_kv_heads=2), group=0))
    return [layer.draft for layer in discovery._layers(config, stated, names)]


def test_a_looped_models_layers_are_never_taken_for_a_drafters():
    assert drafts("eagle", [0, 1, 2]) == drafts("mtp", [0, 1, 0]) == [False, False, True]
    assert not any(drafts("ngram", [0, 2, 1, 3]))
    with pytest.raises(KvbatonError, match="cannot tell its drafter's layers"):
        drafts("eagle", [0, 2, 1, 3, 4])
