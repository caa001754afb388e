from dataclasses import replace

import pytest

from kvbaton.errors import KvbatonError
from kvbaton.spec.cache import SCALES_VARIABLE, Checkpoint, check_cache
from kvbaton.spec.deployment import Spec
from kvbaton.spec.flags import flag_value
from kvbaton.spec.launch import Machine, launch

MLA = {"kv_lora_rank": 512}
SPARSE = MLA | {"index_topk": 2048}
W8A8 = {"model.layers.0.self_attn.q_a_proj.weight": "W8A8_DYNAMIC"}
C8, FA_QUANT = {"kv_cache_type": "C8"}, W8A8 | {"fa_quant_type": "FAKQuant"}
ASKED = {"decode": {"kvCache": "c8"}}
GIVEN = {"decode": {"kvCache": "c8", "kvScales": {"path": "scales"}}}


def launches(checkpoint, **fields):
    spec = Spec.model_validate({"model": "a/b", "accelerator": "ascend"} | fields)
    check_cache(spec, checkpoint)
    found = {"prefill": replace(checkpoint, folder=None), "decode": checkpoint}
    machine = Machine(cores=2, ranks=2, native_bf16=True)
    return [
        launch(spec, role, host="127.0.0.1", port=1, machine=machine, checkpoint=found[role])
        for role in found
    ]


@pytest.mark.parametrize(
    ("config", "description", "fields", "dtypes"),
    [
        ({}, {}, {}, [None, None]),
        ({}, C8, {}, [None, "int8"]),
        ({}, FA_QUANT, {}, [None, None]),
        (MLA, W8A8, {}, [None, None]),
        (MLA, FA_QUANT, {}, [None, "int8"]),
        ({"text_config": MLA}, FA_QUANT, ASKED, [None, "int8"]),
        (MLA, W8A8, GIVEN, [None, "int8"]),
        (MLA, FA_QUANT, {"decode": {"engineArgs": ["--kv-cache-dtype", "auto"]}}, [None, "auto"]),
        (MLA, FA_QUANT, {"kvTransfer": {"connector": "upstream"}}, [None, None]),
        (SPARSE, W8A8, {}, [None, None]),
        (SPARSE, FA_QUANT, {"kvTransfer": {"codec": "none"}}, ["int8", "int8"]),
        (SPARSE, W8A8, ASKED | {"engineArgs": ["--kv-cache-dtype", "int8"]}, ["int8", "int8"]),
    ],
)
def test_each_role_gets_the_cache_dtype_that_it_takes(config, description, fields, dtypes):
    found = launches(Checkpoint.of(config, description), **fields)
    assert [flag_value(each.argv, "--kv-cache-dtype") for each in found] == dtypes
    assert not [each for each in found if SCALES_VARIABLE in each.env]


def test_on_ascend_decode_alone_loads_the_folder_with_the_scales_under_the_models_name():
    found = launches(Checkpoint(folder="/links"), **GIVEN)
    assert [flag_value(each.argv, "--model") for each in found] == ["a/b", "/links"]
    assert [flag_value(each.argv, "--served-model-name") for each in found] == ["a/b", "a/b"]


@pytest.mark.parametrize(("fields", "source"), [(GIVEN, "scales"), ({}, None)])
def test_on_a_cpu_decode_alone_is_told_where_its_scales_are(fields, source):
    found = launches(Checkpoint(folder="/snapshot"), accelerator="cpu", **fields)
    assert [each.env[SCALES_VARIABLE] for each in found] == ["", source or ""]
    assert [flag_value(each.argv, "--model") for each in found] == ["a/b", "a/b"]


@pytest.mark.parametrize(
    ("config", "description", "fields", "message"),
    [
        ({}, C8, {"kvTransfer": {"codec": "none"}}, "which codec none cannot fill"),
        ({}, C8, {"kvTransfer": {"codec": "auto"}}, "use codec c8"),
        ({}, C8, {"accelerator": "cpu"}, "only vllm-ascend can load"),
        (MLA, FA_QUANT, {"accelerator": "cuda"}, "only vllm-ascend can load"),
        ({}, C8, GIVEN, "has scales of its own"),
        ({}, {}, GIVEN | {"engineArgs": ["--kv_cache_dtype=fp8"]}, "decode has --kv-cache-dtype fp8"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, GIVEN, "is quantized by fp8"),
        ({}, {}, GIVEN | {"engineArgs": ["-q", "awq"]}, "is quantized by awq"),
        ({}, {}, GIVEN | {"engineArgs": ["--load-format", "sharded_state"]}, "might not load"),
        (MLA, {}, GIVEN, "use a ModelSlim W8A8 checkpoint"),
        (MLA, W8A8, GIVEN | {"accelerator": "cpu"}, "runs only on ascend"),
        (SPARSE, W8A8, ASKED, "add --kv-cache-dtype int8 to the shared engineArgs"),
        (SPARSE, FA_QUANT, GIVEN, "takes no scales"),
    ],
)
def test_a_cache_that_would_not_be_what_was_asked_is_refused(config, description, fields, message):
    with pytest.raises(KvbatonError, match=message):
        launches(Checkpoint.of(config, description), **fields)


def test_an_engine_without_a_connector_is_refused_only_what_concerns_it():
    alone = {"model": "a/b", "accelerator": "ascend", "router": {"split": "never"}}
    check_cache(Spec.model_validate(alone | {"kvTransfer": {"codec": "none"}}), Checkpoint.of({}, C8))
    with pytest.raises(KvbatonError, match="--block-size is 48"):
        check_cache(Spec.model_validate(alone | {"engineArgs": ["--block-size=48"]}), Checkpoint.of({}, C8))
