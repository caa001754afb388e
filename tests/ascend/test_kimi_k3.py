"""Kimi K3 under the real vllm-ascend: the example's flags, and the checkpoint of `make test-device`."""

import json
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
import transformers

from kvbaton.cli.model import read_checkpoint
from kvbaton.spec.cache import DESCRIPTION
from kvbaton.spec.launch import Machine, Place, launch
from kvbaton.spec.manifest import parse_manifest
from tests.kimi import checkpoints

EXAMPLE = Path(__file__).parents[2] / "examples" / "ascend-kimi-k3.yaml"
TEXT = checkpoints.WIDE | {"max_position_embeddings": 1 << 20}
DRAFT = {
    **{key: value for key, value in TEXT.items() if key.endswith(("_size", "_rank", "_dim", "_heads"))},
    "architectures": ["K3DSparkModel"],
    "model_type": "k3_dspark",
    "dtype": "bfloat16",
    "num_hidden_layers": 1,
    "max_position_embeddings": 1 << 20,
    "target_layer_ids": [1, 3],
    "num_target_layers": 2,
}


def configured(folder, config):
    """The config check reads no weights, but its reasoning parser wants a tokenizer."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.usefixtures("handover")
def test_every_node_of_the_example_is_accepted(tmp_path, monkeypatch):
    from tests.ascend.engine import configure

    # The image processor is code that comes with the checkpoint.
    for name in ("cached_get_image_processor", "KimiK3Processor"):
        monkeypatch.setattr(f"vllm.models.kimi_k3.common.mm_preprocess.{name}", mock.Mock())
    model = configured(tmp_path / "k3", checkpoints.CONFIGS["k3-nested"] | {"text_config": TEXT})
    Path(model, DESCRIPTION).write_text(json.dumps({"lm_head.weight": "FLOAT"}))
    draft = configured(tmp_path / "draft", DRAFT)
    spec = parse_manifest(EXAMPLE.read_text().replace("Inferact/Kimi-K3-DSpark", draft).encode())
    spec = spec.model_copy(update={"model": model, "draft_weights": None})
    given = {"host": "127.0.0.1", "port": 8100, "machine": Machine(2, 1, True)}
    for role in spec.roles:
        for node in range(spec.workers(role).nodes):
            place = Place(node, "127.0.0.1")
            plan = launch(spec, role, **given, place=place, checkpoint=read_checkpoint(model, ()))
            config = configure(list(plan.argv), plan.env)
            assert config.speculative_config.draft_model_config.architecture == "K3DSparkModel"
            assert config.model_config.multimodal_config.get_limit_per_prompt("image") == 2
            assert config.cache_config.enable_prefix_caching
            assert ("Recompute" in str(config.scheduler_config.scheduler_cls)) == (role == "decode")


@pytest.mark.slow
def test_its_own_model_is_filled_by_the_device_tests_checkpoint(handover, tmp_path, monkeypatch):
    from vllm_ascend.models.kimi_k3.kimi_k3 import AscendKimiLinearForCausalLM as Model

    from tests.ascend.engine import Rank, configure

    load, unfilled = Model.load_weights, []

    def load_weights(model, weights):
        loaded = load(model, weights)
        unfilled.extend(name.rpartition(".")[2] for name, _ in model.named_parameters() if name not in loaded)
        return loaded

    monkeypatch.setattr(Model, "load_weights", load_weights)
    folder = checkpoints.make("k3-wide", tmp_path / "k3")
    plan = handover.command(folder, "decode", flags=checkpoints.ASCEND_FLAGS, router={"split": "never"})
    Rank(configure(plan.argv, plan.env), 0)
    assert unfilled == ["ascend_conv1d_weight"] * 3
