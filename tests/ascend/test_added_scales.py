"""Scales from a file reach vllm-ascend's own loader, by the steps that `kvbaton decode` takes."""

import json

import pytest
import safetensors.torch
import torch

from kvbaton.calibration import scales
from kvbaton.cli.cache import with_scales
from kvbaton.cli.model import read_checkpoint
from kvbaton.engine import identity
from kvbaton.spec.cache import check_cache
from kvbaton.spec.deployment import Spec
from kvbaton.spec.launch import Machine, launch
from tests.ascend import checkpoints


def shard(folder):
    """As large checkpoints come: in several files, with an index that vLLM goes by."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    files = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        safetensors.torch.save_file(
            {name: tensors[name] for name in files if files[name] == file}, folder / file
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("attention", "form"),
    [
        pytest.param("grouped", "one file", marks=pytest.mark.slow),
        ("grouped", "indexed"),
        ("latent", "ModelSlim's"),
    ],
)
def test_decode_loads_added_scales_and_still_pairs_with_prefill(vllm_ascend, tmp_path, attention, form):
    from tests.ascend.engine import Engine

    model = checkpoints.make(tmp_path / "model", attention, quantized=attention == "latent")
    if form == "indexed":
        shard(model)
    elif form == "ModelSlim's":
        (model / "model.safetensors").rename(model / "quant_model_weights.safetensors")
    config = checkpoints.CONFIGS[attention]
    layers = checkpoints.random_scales(config)
    scales.save(tmp_path / "scales", layers, scales.Geometry.of(config), "tiny", model)
    decode = {"tensorParallel": 2, "kvCache": "c8", "kvScales": {"path": str(tmp_path / "scales")}}
    args = ["--skip-tokenizer-init", "--enforce-eager", "--max-model-len", "1024", "--no-async-scheduling"]
    fields = {"accelerator": "ascend", "kvTransfer": {"transport": "tcp"}, "engineArgs": args}
    spec = Spec.model_validate({"model": str(model), "decode": decode, **fields})

    found = dict.fromkeys(spec.roles, read_checkpoint(spec.model, ()))
    check_cache(spec, found["decode"])
    kept = {"HF_ASSETS_CACHE": str(tmp_path / "kept")}
    spec, found["decode"] = with_scales(spec, found["decode"], kept, calibrate=False)
    dtypes, identities = {}, {}
    for role in spec.roles:
        plan = launch(
            spec, role, host="127.0.0.1", port=8100, machine=Machine(2, 2, True), checkpoint=found[role]
        )
        engine = Engine(plan.argv, plan.env)
        try:
            identities[role] = identity.compatibility(engine.config, "")
            dtypes[role] = {tuple(each.dtype for each in cache) for cache in engine.ranks[0].caches.values()}
        finally:
            engine.close()

    assert identities["prefill"] == identities["decode"]
    assert dtypes["prefill"] == {(torch.bfloat16, torch.bfloat16)}
    assert dtypes["decode"] == {(torch.int8, torch.int8 if attention == "grouped" else torch.bfloat16)}
    attributes = {"K": "k_cache_scale", "V": "v_cache_scale", "latent": "fak_descale"}
    for rank in engine.ranks:
        for name in rank.caches:
            for plane, scale in layers[scales.layer_number(name)].scales.items():
                loaded = getattr(rank.layers[name], attributes[plane])
                assert torch.equal(loaded.flatten(), scale.flatten().bfloat16())
