"""Hand-overs of recurrent state, windows, shared KV and drafters' layers, on vllm-ascend's own caches."""

import dataclasses
import json

import pytest
import torch

from kvbaton.errors import KvbatonError
from tests.ascend import checkpoints, families

FAMILIES = ["Qwen3-Next", "Qwen3.5", "Kimi K3", "Gemma 3", "Gemma 4", "GLM 5"]
# The model, the method, and the draft weights if they are not the model's.
DRAFTERS = [
    ("DeepSeek V3", "mtp", None),
    ("GLM 5", "mtp", None),
    ("Qwen3-Next", "mtp", None),
    ("Kimi K3", "mtp", None),
    ("Qwen3", "eagle3", "EAGLE 3"),
    ("Kimi K3", "dspark", "K3 DSpark"),
    ("Qwen3.5", "dspark", "windowed DSpark"),
]
INT8_DRAFTERS = [("mtp", None), ("eagle3", "EAGLE 3"), ("dspark", "Qwen3 DSpark")]
KV_NZ = ("--additional-config", '{"enable_kv_nz": true}')


def cases(every, *quick):
    return [
        pytest.param(case, marks=() if case in quick else pytest.mark.slow, id=str(case)) for case in every
    ]


@pytest.fixture
def start(handover, tmp_path):
    started = []

    def start(model, role, ranks=1, flags=(), **fields):
        """`model` is a family, or a checkpoint's folder."""
        if isinstance(model, str):
            model = families.make(tmp_path, model)
            flags = ("--load-format=dummy", "--language-model-only", *flags)
        started.append(handover.start(model, role, ranks, flags, **fields))
        return started[-1]

    yield start
    for engine in started:
        engine.discard()


@pytest.fixture
def speculation(tmp_path):
    def flags(method, weights=None):
        settings = {"method": method, "num_speculative_tokens": 2}
        settings["draft_load_config"] = {"load_format": "dummy", "device": "cpu"}
        if weights:
            settings["model"] = str(families.make(tmp_path, weights))
        return "--speculative-config", json.dumps(settings)

    return flags


def check(handover, prefill, decode, codecs=("none", "c8")):
    rows = handover.random_rows(prefill)
    for codec in codecs:
        tables = handover.hand_over(prefill, decode, rows, codec)
        assert handover.mismatches(decode, rows, tables, codec) == []
    return tables


def planes(engine):
    return engine.ranks[-1].connector._rank.cache.shard.planes


@pytest.mark.parametrize(
    "case",
    cases(
        [(family, *sizes) for family in FAMILIES for sizes in ((4, 1), (2, 4))],
        ("Qwen3.5", 4, 1),
        ("Kimi K3", 2, 4),
        ("Gemma 4", 4, 1),
    ),
)
def test_decode_holds_what_its_own_layers_would_have_written(handover, start, case):
    family, sending, receiving = case
    check(handover, start(family, "prefill", sending), start(family, "decode", receiving))


@pytest.mark.slow
@pytest.mark.parametrize("caching", [(), ("--no-enable-prefix-caching",)], ids=["cached", "uncached"])
@pytest.mark.parametrize("family", ["Qwen3-Next", "Kimi K3", "Gemma 3"])
def test_a_prompt_may_end_at_either_side_of_a_blocks_edge(handover, start, monkeypatch, family, caching):
    prefill, decode = start(family, "prefill", 2, caching), start(family, "decode", 1, caching)
    for tokens in (2, 129, 256, 257, 258):
        monkeypatch.setattr(handover, "TOKENS", tokens)
        check(handover, prefill, decode)


def test_the_judge_finds_a_state_whose_q_and_k_are_swapped(handover, start):
    prefill, decode = start("Kimi K3", "prefill"), start("Kimi K3", "decode")
    rows = handover.random_rows(prefill)
    tables = handover.hand_over(prefill, decode, rows)
    name, state = next(iter(rows.items()))
    state[:2] = state[1::-1]
    assert (0, name, 0) in handover.mismatches(decode, rows, tables)


def test_a_window_leaves_its_first_block_behind_and_shared_kv_travels_once(handover, start):
    prefill, decode = start("Gemma 3", "prefill"), start("Gemma 3", "decode")
    tables = check(handover, prefill, decode, ["none"])
    assert [bool(tables[name][0]) for name in decode.ranks[0].caches] == [False, True] * 2
    shared = start("Gemma 4", "decode")
    assert len(shared.ranks[0].model_runner.caches) == 4
    assert [(plane.name, plane.window) for plane in planes(shared)] == [
        ("K", 150),
        ("V", 150),
        ("K", 0),
        ("V", 0),
    ]


@pytest.mark.parametrize(
    "case",
    cases(
        [(*drafter, roles) for drafter in DRAFTERS for roles in ("both", "decode")],
        ("Kimi K3", "dspark", "K3 DSpark", "both"),
        ("Qwen3.5", "dspark", "windowed DSpark", "both"),
        ("Qwen3-Next", "mtp", None, "decode"),
    ),
)
def test_a_drafters_layers_arrive_if_prefill_has_them_and_are_cleared_if_not(
    handover, start, speculation, case
):
    family, *drafter, roles = case
    flags = speculation(*drafter)
    prefill, decode = (
        start(family, "prefill", 2, flags * (roles == "both")),
        start(family, "decode", 1, flags),
    )
    assert prefill.descriptor.compatibility == decode.descriptor.compatibility
    assert any(plane.draft for plane in planes(decode))
    check(handover, prefill, decode)


@pytest.mark.slow
def test_kimis_state_arrives_when_its_drafts_are_replayed_in_place_of_having_blocks(
    handover, start, speculation
):
    flags = (*speculation("dspark", "K3 DSpark"), "--use-replayssm")
    check(handover, start("Kimi K3", "prefill", 2, flags), start("Kimi K3", "decode", 1, flags))


@pytest.mark.slow
@pytest.mark.parametrize("drafter", DRAFTERS, ids=str)
def test_a_drafters_layers_are_told_by_name_where_the_runner_marks_none(start, speculation, drafter):
    from kvbaton.engine import discovery

    (rank,) = start(drafter[0], "decode", 1, speculation(*drafter[1:])).ranks
    marked = [name for name in rank.caches if rank.layers[name].is_draft_layer]
    for name in marked:
        rank.layers[name].is_draft_layer = False
    stated = discovery.cache_layers(rank.connector._kv_cache_config)
    found = discovery._layers(rank.vllm_config, stated, rank.caches)
    assert [layer.name for layer in found if layer.draft] == marked != []


@pytest.mark.parametrize(
    "case",
    cases(
        [(*drafter, roles) for drafter in INT8_DRAFTERS for roles in ("both", "decode")],
        ("mtp", None, "both"),
        ("dspark", "Qwen3 DSpark", "decode"),
    ),
)
def test_an_int8_latent_arrives_beside_a_drafter_in_floats(handover, start, speculation, tmp_path, case):
    *drafter, roles = case

    def describe_mtp(_, description):
        last = [key for key in description if ".layers.3." in key and key.endswith(".weight")]
        description |= {key.replace(".3.", ".4."): "FLOAT" for key in last}

    config = families.CONFIGS["DeepSeek V3"] | {"hidden_size": 128, "num_hidden_layers": 4}
    config["first_k_dense_replace"] = 5
    model = checkpoints.make(tmp_path / "tiny", "latent", c8=True, edit=describe_mtp, **config)
    flags = speculation(*drafter)
    prefill, decode = start(model, "prefill", 2, flags * (roles == "both")), start(model, "decode", 1, flags)
    assert {plane.draft for plane in planes(decode) if plane.is_static} == {False}
    check(handover, prefill, decode, ["c8"])


@pytest.mark.parametrize("family", cases(["Qwen3.5", "Gemma 3"], "Qwen3.5"))
def test_a_c8_cache_is_filled_beside_a_state_and_within_a_window(handover, start, tmp_path, family):
    model = families.make_c8(tmp_path, family)
    prefill, decode = start(model, "prefill", 4), start(model, "decode", 2)
    assert all(plane.is_static != bool(plane.rows) for plane in planes(decode))
    check(handover, prefill, decode, ["c8"])


@pytest.mark.parametrize("family", cases(["Kimi K3", "Gemma 3"], "Kimi K3"))
def test_a_preempted_request_ends_as_recomputed_and_leaves_no_block(handover, start, family):
    prefill, decode = start(family, "prefill"), start(family, "decode")
    idle = [engine.blocks.get_num_free_blocks() for engine in (prefill, decode)]
    request = handover.begin(prefill, decode, handover.random_rows(prefill, 250), max_tokens=100)
    handover.run(prefill, decode, done=lambda: request in decode.tables)
    held = decode.blocks.get_new_blocks(decode.blocks.get_num_free_blocks())
    handover.run(prefill, decode, done=lambda: decode.finished(request))
    decode.blocks.free_blocks(held)
    assert decode.outputs[request].stop_reason == "recomputed"
    assert {count for *_, count in decode.steps} == {1}
    handover.run(
        prefill, decode, done=lambda: [one.blocks.get_num_free_blocks() for one in (prefill, decode)] == idle
    )


@pytest.mark.parametrize(
    ("family", "flags", "reason"),
    [
        ("Kimi K3", KV_NZ, "MLA without rope, which vllm-ascend may write as ND"),
        # With an override, the command line leaves the judgement to the engine.
        (
            "DeepSeek V4",
            ("--hf-overrides", "{}", "--max-model-len=32"),
            "compressed attention, as in DeepSeek V4",
        ),
    ],
)
def test_other_caches_are_refused_by_layer_and_name(start, family, flags, reason):
    with pytest.raises(KvbatonError, match=rf"layers\.\d.*{reason}"):
        start(family, "decode", flags=flags)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint8], ids=str)
def test_fp8_is_refused_by_name(start, dtype):
    """The A2 build makes no such cache, so this is one of its own specs with A5's dtype."""
    from kvbaton.engine.platforms import platform_of

    (rank,) = start("Qwen3", "decode").ranks
    specs = {name: dataclasses.replace(spec, dtype=dtype) for name, spec in rank.specs.items()}
    with pytest.raises(KvbatonError, match=r"layers\.0.*fp8 or another of A5's formats"):
        platform_of(rank.vllm_config, "decode").check(specs)
