"""Hidden states out of the caches that vllm-ascend allocates, written by vLLM's own layer."""

import contextlib

import pytest
import torch
from safetensors.torch import load_file

from tests.ascend import families

LAYERS, TOKENS = [0, 2, 4], 300


@pytest.mark.parametrize(
    ("family", "ranks"), [("Qwen3", 2), pytest.param("Qwen3.5", 1, marks=pytest.mark.slow)]
)
def test_a_prompts_states_are_exported_whatever_its_other_caches_hold(handover, tmp_path, family, ranks):
    folder, states = tmp_path / "states", torch.randn(TOKENS, len(LAYERS), 128).bfloat16()
    flags = ("--load-format=dummy", "--language-model-only")
    wanted = {"layers": LAYERS, "path": str(folder)}

    def forward(rank, tokens, tables):
        (name,) = (name for name in rank.caches if "cache_only" in name)
        layer, size = rank.layers[name], rank.specs[name].block_size
        slots = tables[name][tokens // size] * size + tokens % size
        layer.impl.do_kv_cache_update(layer, states[tokens], rank.caches[name], slots)
        for other in rank.caches.keys() - {name}:
            for part in rank.caches[other]:
                part.fill_(torch.nan)

    model = families.make(tmp_path, family)
    with contextlib.closing(handover.start(model, "prefill", ranks, flags, hiddenStates=wanted)) as prefill:
        prefill.forward, free = forward, prefill.blocks.get_num_free_blocks()
        prefill.add("request", list(range(TOKENS)), 1, {"export_id": "one"})
        handover.run(
            prefill, done=lambda: prefill.finished("request") and prefill.blocks.get_num_free_blocks() == free
        )
    tensors = load_file(folder / "one.safetensors")
    assert tensors["hidden_states"].equal(states)
    assert tensors["token_ids"].tolist() == list(range(TOKENS))
