"""The flags that kvbaton renders, under vllm-ascend's own config check."""

import json
from pathlib import Path

import pytest

from kvbaton.cli.model import read_checkpoint
from kvbaton.spec.launch import Machine, Place, launch
from kvbaton.spec.manifest import parse_manifest
from tests.ascend import checkpoints

EXAMPLES = Path(__file__).parents[2] / "examples"
_LARGE = {"num_attention_heads": 64, "max_position_embeddings": 163840, "moe_intermediate_size": 64}
_EXPERTS = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_experts": 128}
_DEEPSEEK = {"n_routed_experts": 256, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1}
# Tiny models of each example's architecture.
STAND_INS = {
    "ascend-c8": ("grouped", _LARGE),
    "ascend-qwen3-235b": ("grouped", _LARGE | _EXPERTS | {"num_key_value_heads": 4}),
    "ascend-deepseek-v3.1": ("latent", _LARGE | _DEEPSEEK | {"num_key_value_heads": 64}),
}
ELSEWHERE = {"ascend-kimi-k3"}  # in test_kimi_k3.py, since it needs a draft


@pytest.fixture(scope="module")
def configure(handover):
    from tests.ascend.engine import configure

    return lambda *args, **fields: configure((plan := handover.command(*args, **fields)).argv, plan.env)


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    return checkpoints.make(tmp_path_factory.mktemp("model") / "tiny", "grouped")


def recomputes(config):
    return "Recompute" in str(config.scheduler_config.scheduler_cls)


@pytest.mark.usefixtures("handover")
@pytest.mark.parametrize("c8", [False, True], ids=["float", "C8"])
@pytest.mark.parametrize("name", sorted({path.stem for path in EXAMPLES.glob("ascend-*.yaml")} - ELSEWHERE))
def test_every_node_of_an_example_is_accepted(tmp_path, name, c8):
    from tests.ascend.engine import configure

    attention, overrides = STAND_INS[name]
    model = checkpoints.make(tmp_path / "tiny", attention, quantized=True, c8=c8, **overrides)
    spec = parse_manifest((EXAMPLES / f"{name}.yaml").read_bytes()).model_copy(update={"model": str(model)})
    given = {"host": "127.0.0.1", "port": 8100, "machine": Machine(2, 1, True)}
    for role in spec.roles:
        for node in range(spec.workers(role).nodes):
            place, checkpoint = Place(node, "127.0.0.1"), read_checkpoint(spec.model, ())
            plan = launch(spec, role, **given, place=place, checkpoint=checkpoint)
            config = configure([*plan.argv, "--skip-tokenizer-init"], plan.env)
            int8 = role == "decode" and (c8 or spec.decode.kv_cache == "c8")
            assert config.cache_config.cache_dtype == ("int8" if int8 else "auto")
            # The draft layer of DeepSeek's stand-in has no scales.
            floats = ["2"] if int8 and config.speculative_config else []
            assert config.cache_config.kv_cache_dtype_skip_layers == floats
            assert config.parallel_config.tensor_parallel_size == spec.workers(role).tensor_parallel
            assert recomputes(config) == (role == "decode")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--additional-config", '{"weight_nz_mode": 0}'], True),
        (["--additional_config=" + json.dumps({"weight_nz_mode": 0, "scheduler_config": {}})], True),
        (["--additional-config.weight_nz_mode", "0"], True),
        (["--additional-config", '{"weight_nz_mode": 0, "recompute_scheduler_enable": false}'], False),
        (
            ["--additional-config.weight_nz_mode=0", "--additional-config.recompute_scheduler_enable=false"],
            False,
        ),
    ],
)
def test_the_recompute_scheduler_joins_the_users_settings_and_yields_to_them(
    configure, grouped, flags, expected
):
    config = configure(grouped, "decode", flags=flags)
    assert recomputes(config) == expected
    assert config.additional_config["weight_nz_mode"] == 0


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_the_upstream_connector_is_accepted(configure, grouped, role):
    other = {"decode": {"tensorParallel": 2}} if role == "prefill" else {"prefill": {"tensorParallel": 4}}
    config = configure(
        grouped, role, 4 if role == "prefill" else 2, kvTransfer={"connector": "upstream"}, **other
    )
    assert config.kv_transfer_config.kv_connector == "MooncakeConnectorV1"
    assert recomputes(config) == (role == "decode")


def test_an_engine_that_runs_whole_requests_is_accepted(configure, grouped):
    config = configure(grouped, "decode", router={"split": "never"})
    assert config.kv_transfer_config is None
    assert not recomputes(config)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_c8_checkpoint_is_accepted_beside_a_pool(configure, tmp_path, role):
    pool = {"extraConnectors": [{"name": "AscendStoreConnector", "config": {"backend": "mooncake"}}]}
    config = configure(checkpoints.make(tmp_path / "tiny", "grouped", c8=True), role, **{role: pool})
    assert config.kv_transfer_config.kv_connector == "MultiConnector"
    assert config.kv_transfer_config.is_kv_producer == (role == "prefill")
