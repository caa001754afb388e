import pytest

from kvbaton.errors import KvbatonError
from kvbaton.spec.deployment import Spec
from kvbaton.spec.fit import check_fit

GROUPED = {"num_attention_heads": 12, "num_key_value_heads": 2}


def check(config, size=1, args=(), **fields):
    fields |= {"model": "a/b", "decode": {"tensorParallel": size}, "engineArgs": args}
    check_fit(Spec.model_validate(fields), "decode", config)


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        (GROUPED, [1, 2, 4, 6, 12]),
        ({"text_config": GROUPED}, [1, 2, 4, 6, 12]),
        ({"num_attention_heads": 9, "num_key_value_heads": 3, "layer_types": ["full_attention"]}, [1, 3, 9]),
        ({"n_head": 12}, [1, 2, 3, 4, 6, 12]),
        (GROUPED | {"kv_lora_rank": 512}, [1, 2, 3, 4, 6, 12]),
        (GROUPED | {"linear_num_key_heads": 4, "linear_num_value_heads": 12}, [1, 2, 4]),
        (GROUPED | {"kv_lora_rank": 512, "linear_attn_config": {"num_heads": 6}}, [1, 2, 3, 6]),
    ],
)
def test_only_sizes_that_fit_the_heads_pass_and_the_rest_are_told_which(config, sizes):
    for size in range(1, 25):
        if size in sizes:
            check(config, size)
        else:
            with pytest.raises(KvbatonError, match=f"decode TP {size} .* {', '.join(map(str, sizes))}$"):
                check(config, size)


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        ({"model_type": "mamba2", "state_size": 128}, "Mamba"),
        ({"layer_types": ["linear_attention", "full_attention"], "mamba_d_state": 16}, "Mamba"),
        ({"text_config": {"ssm_state_size": 128}}, "Mamba"),
        ({"layer_types": ["conv", "full_attention"]}, "short-convolution"),
        ({"compress_ratios": [0, 4, 128]}, "DeepSeek V4's compressed cache.* upstream"),
    ],
)
def test_an_unsupported_cache_is_refused_by_name(config, kind):
    with pytest.raises(KvbatonError, match=kind):
        check(config)
    check(config, kvTransfer={"connector": "upstream"})


@pytest.mark.parametrize("accelerator", ["ascend", "cuda", "cpu"])
@pytest.mark.parametrize(
    "config",
    [
        {"kv_lora_rank": 512},
        {"layer_types": ["sliding_attention", "full_attention"]},
        {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2},
        {"layer_types": ["attention"], "mamba_d_state": 128},
    ],
)
def test_the_caches_that_travel_pass_on_every_accelerator(config, accelerator):
    check(config, accelerator=accelerator)


def test_every_pipeline_stage_needs_a_layer():
    spec = Spec.model_validate({"model": "a/b", "decode": {"pipelineParallel": 3}})
    check_fit(spec, "decode", {"num_hidden_layers": 3})
    with pytest.raises(KvbatonError, match="pipelineParallel is 3, but a/b has 2 layers"):
        check_fit(spec, "decode", {"num_hidden_layers": 2})


@pytest.mark.parametrize(
    ("config", "args"),
    [(GROUPED, ["--hf-overrides", "{}"]), ({"heads": "?"}, [])],
)
def test_what_the_config_does_not_settle_is_left_to_the_engine(config, args):
    check(config, 3, args)


@pytest.mark.parametrize(
    ("workers", "cure"),
    [
        ({"expertParallel": True}, "decode.expertParallel is set, but a/b has no experts"),
        ({"tensorParallel": 2, "dataParallel": 2, "nodes": 4}, "use replicas"),
    ],
)
def test_layouts_that_need_experts_are_refused_for_a_dense_model(workers, cure):
    spec = Spec.model_validate({"model": "a/b", "accelerator": "ascend", "decode": workers})
    with pytest.raises(KvbatonError, match=cure):
        check_fit(spec, "decode", GROUPED)
    check_fit(spec, "prefill", GROUPED)
    for experts in ({"num_local_experts": 8}, {"ffn_config": {"moe_top_k": 2}}):
        check_fit(spec, "decode", GROUPED | experts)


@pytest.mark.parametrize("workers", [{"dataParallel": 2}, {"tensorParallel": 2, "expertParallel": True}])
def test_a_cpu_cannot_share_out_experts(workers):
    spec = Spec.model_validate({"model": "a/b", "prefill": {"tensorParallel": 2}, "decode": workers})
    with pytest.raises(KvbatonError, match="CPU build cannot share out the experts"):
        check_fit(spec, "decode", GROUPED | {"num_experts": 8})
    check_fit(spec, "prefill", GROUPED | {"num_experts": 8})
    check_fit(spec, "decode", GROUPED | {"num_experts": None})
