import json
import subprocess
import sys

import pytest

from kvbaton.cli.engine import environment

pytestmark = pytest.mark.slow

# In a process of its own, since a patch cannot be undone.
OPERATORS = """
import json, sys
from vllm import EngineArgs
for folder, theirs in json.loads(sys.argv[1]):
    args = EngineArgs(folder, skip_tokenizer_init=True, enforce_eager=True, compilation_config=theirs)
    print("operators", *args.create_engine_config().compilation_config.custom_ops)
"""


def test_on_a_cpu_only_mla_loses_the_rotary_operator_and_the_user_has_the_last_word(tmp_path):
    for name, family in (("DeepseekV3", "deepseek_v3"), ("Llama", "llama")):
        (tmp_path / name).mkdir()
        config = {"architectures": [f"{name}ForCausalLM"], "model_type": family}
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    latent, grouped = str(tmp_path / "DeepseekV3"), str(tmp_path / "Llama")
    cases = [
        (latent, {}),
        (latent, {"custom_ops": ["none", "+rms_norm"]}),
        (latent, {"custom_ops": ["all", "+rotary_embedding"]}),
        (grouped, {}),
    ]
    env = environment({"KVBATON_SHARED_CORES": "0", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"})
    argv = [sys.executable, "-c", OPERATORS, json.dumps(cases)]
    lines = subprocess.run(argv, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    assert [set(line.split()[1:]) for line in lines if line.startswith("operators")] == [
        {"all", "-rotary_embedding"},
        {"none", "+rms_norm", "-rotary_embedding"},
        {"all", "+rotary_embedding"},
        {"all"},
    ]
