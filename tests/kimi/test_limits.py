"""vLLM's real config check, with the plugin loaded through its entry point. No engine starts."""

import json
import subprocess
import sys

import pytest

from kvbaton.cli.engine import environment

pytestmark = pytest.mark.slow

MXFP4 = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}
REFUSED = {
    "the speculative method mtp": {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}},
    "the speculative method ngram": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 1}},
    "quantized weights": {"hf_overrides": {"quantization_config": MXFP4}},
    "MLA with rotary positions": {"hf_overrides": {"text_config": {"mla_use_nope": False}}},
    "the activation 'gelu'": {"hf_overrides": {"text_config": {"hidden_act": "gelu"}}},
    "a cache in fp8": {"kv_cache_dtype": "fp8"},
    "LoRA adapters": {"enable_lora": True},
    "expert parallelism": {"enable_expert_parallel": True},
    "pipeline parallelism": {"pipeline_parallel_size": 2},
    "data parallelism": {"data_parallel_size": 2},
}


@pytest.fixture
def configure(tmp_path):
    def run(cases):
        argv = [sys.executable, "-m", "tests.kimi.configure", json.dumps(cases), tmp_path / "results"]
        subprocess.run(argv, env=environment({}), check=True)
        return json.loads((tmp_path / "results").read_text())

    return run


def test_what_the_portable_model_lacks_is_refused_by_name(configure, checkpoint):
    results = configure([{"model": checkpoint("k3-nested"), **case} for case in REFUSED.values()])
    assert [str(result).partition(":")[0] for result in results] == [
        f"Kimi on a CPU does not support {name}" for name in REFUSED
    ]


def test_cached_context_stays_as_the_user_set_it_and_other_models_do_not_load_ours(
    configure, checkpoint, tiny
):
    kimi = {"model": checkpoint("k3"), "max_num_batched_tokens": 300}
    other, default, chosen = configure(
        [{"model": tiny("two-heads")}, kimi, {**kimi, "enable_prefix_caching": False, "block_size": 256}]
    )
    assert not other["loaded"]
    assert (
        default.items()
        >= {"chunks": True, "budget": 300, "prefixes": True, "block": 128, "mla": True}.items()
    )
    assert chosen.items() >= {"chunks": True, "prefixes": False, "block": 256}.items()
