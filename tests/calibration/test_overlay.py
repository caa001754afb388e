"""tests/ascend/test_added_scales.py gives these folders to vllm-ascend itself."""

import json
from types import SimpleNamespace

import pytest

from kvbaton.calibration import overlay, scales
from kvbaton.engine import identity
from kvbaton.errors import KvbatonError
from tests.calibration.checkpoints import GROUPED, layers, make, weights

GEOMETRY = scales.Geometry.of(GROUPED)


def compatibility(folder, quantization):
    model = SimpleNamespace(
        model=str(folder),
        revision=None,
        served_model_name="a",
        quantization=quantization,
        hf_text_config=None,
    )
    load = SimpleNamespace(load_format="auto", download_dir=None)
    return identity.compatibility(SimpleNamespace(model_config=model, load_config=load), "")


@pytest.mark.parametrize("form", ["one file", "indexed", "ModelSlim's names"])
def test_a_checkpoint_gains_scales_and_stays_the_one_that_prefill_loads(tmp_path, form):
    shards = [{name: tensor} for name, tensor in weights().items()] if form == "indexed" else []
    model = make(tmp_path / "model", *shards)
    if form == "ModelSlim's names":
        (model / "model-0.safetensors").rename(model / "quant_model_weights.safetensors")
    before = {path: path.read_bytes() for path in model.iterdir()}
    folder = overlay.with_scales(model, layers(), GEOMETRY)

    assert scales.load(folder, GEOMETRY)[1].scales["V"].tolist() == layers()[1].scales["V"].tolist()
    assert {path: path.read_bytes() for path in model.iterdir()} == before
    assert compatibility(folder, "ascend") == compatibility(model, None)
    assert compatibility(folder, "ascend") != compatibility(make(tmp_path / "other", weights(1)), None)
    assert compatibility(folder, "fp8") != compatibility(model, None)


def test_the_description_keeps_what_it_said_of_the_weights(tmp_path):
    model = make(tmp_path / "model", description=dict.fromkeys(weights(), "W8A8") | {"version": "1.0"})
    folder = overlay.with_scales(model, layers(), GEOMETRY)
    merged = json.loads((folder / "quant_model_description.json").read_text())
    assert merged.items() > json.loads((model / "quant_model_description.json").read_text()).items()
    assert merged["kv_cache_type"] == "C8"


def test_the_folder_follows_the_models_files_and_other_scales_get_another(tmp_path):
    model = make(tmp_path / "model")
    folder = overlay.with_scales(model, layers(), GEOMETRY)
    (model / "model-0.safetensors").rename(model / "model.safetensors")
    assert overlay.with_scales(model, layers(), GEOMETRY) == folder
    assert [path.name for path in folder.glob("model*")] == ["model.safetensors"]
    other = layers()
    other[0].scales["K"].mul_(2)
    assert overlay.with_scales(model, other, GEOMETRY) != folder


def test_scales_that_the_loader_would_find_no_module_for_are_refused(tmp_path):
    nested = {f"language_model.{name}": tensor for name, tensor in weights().items()}
    with pytest.raises(KvbatonError, match="layer 0's scales are named after 'model"):
        overlay.with_scales(make(tmp_path / "model", nested), layers(), GEOMETRY)
