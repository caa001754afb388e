import json
import os
import random
from pathlib import Path

import pytest
import safetensors.torch
import torch

from kvbaton.calibration import scales
from kvbaton.errors import KvbatonError
from tests.calibration.checkpoints import GROUPED, LATENT, layers, make, module, saved, weights

GEOMETRY = scales.Geometry.of(GROUPED)
K1, V1 = (f"{module(1)}.{part}_proj.kv_cache_" for part in "kv")


def listed(found):
    return {n: (each.module, {p: s.tolist() for p, s in each.scales.items()}) for n, each in found.items()}


def spoiled(tmp_path, changes, metadata=None, config=GROUPED):
    """A scale file with some tensors replaced, or with None left out."""
    tensors = scales.named_tensors(layers(config), scales.Geometry.of(config)) | changes
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    safetensors.torch.save_file(tensors, tmp_path / "scales", metadata)
    return tmp_path / "scales"


@pytest.mark.parametrize(("kind", "config"), [("grouped", GROUPED), ("latent", LATENT)])
def test_files_of_version_1_load_for_ever(tmp_path, kind, config):
    """Never write these two again: add files for a new version."""
    stored, geometry = Path(__file__).with_name(f"v1-{kind}.safetensors"), scales.Geometry.of(config)
    assert listed(scales.load(stored, geometry, weights=make(tmp_path / "same"))) == listed(layers(config))
    with pytest.raises(KvbatonError, match="layer 0's scales were measured on other weights, those of 'the/"):
        scales.load(stored, geometry, weights=make(tmp_path / "other", weights(shift=1)))

    def contents(path):
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in list(file.keys())}
            return file.metadata(), {name: (each.dtype, each.tolist()) for name, each in tensors.items()}

    assert contents(saved(tmp_path / "new", tmp_path / "same", config)) == contents(stored)


def test_the_same_weights_are_known_however_they_are_saved(tmp_path):
    path, tensors = saved(tmp_path / "scales", make(tmp_path / "model")), weights()
    shards = ({name: tensors[name].float()} for name in reversed(tensors))
    assert len(scales.load(path, GEOMETRY, weights=make(tmp_path / "fp32", *shards))) == 2
    quantized = {name: (tensor * 64).to(torch.int8) for name, tensor in tensors.items()}
    assert len(scales.load(path, GEOMETRY, weights=make(tmp_path / "int8", quantized))) == 2
    tensors[f"{module(1)}.v_proj.weight"][0, 0] += 1
    with pytest.raises(KvbatonError, match="layer 1's scales were measured on other weights"):
        scales.load(path, GEOMETRY, weights=make(tmp_path / "tuned", tensors))


def with_value(value):
    return torch.tensor([1, 1, 1, 1, value, 1], dtype=torch.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({V1 + "scale": None}, "layer 1's V scale is missing"),
        ({K1 + "scale": None, V1 + "scale": None}, "layer 1's K scale is missing"),
        (
            {K1 + "scale": torch.ones(1)},
            "layer 1's K scale has the shape [1], but this model has 2 heads of 3",
        ),
        ({K1 + "scale": torch.ones(3, 2)}, "layer 1's K scale has the shape [3, 2]"),
        ({K1 + "scale": torch.ones(0)}, "layer 1's K scale has the shape [0]"),
        ({K1 + "scale": torch.ones(6, dtype=torch.uint8)}, "layer 1's K scale is of type torch.uint8"),
        ({V1 + "scale": with_value(0)}, "layer 1's V scale is 0 at head 1, channel 1"),
        ({V1 + "scale": with_value(-2)}, "layer 1's V scale is -2 at"),
        ({V1 + "scale": with_value(torch.nan)}, "layer 1's V scale is nan at"),
        ({V1 + "scale": with_value(torch.inf)}, "layer 1's V scale is inf at"),
        ({V1 + "scale": with_value(1e-6)}, "reciprocal must be positive and finite in float16"),
        ({K1 + "offset": with_value(3) - 1}, "layer 1's K scale comes with an offset of 2"),
        ({K1 + "offset": torch.tensor([torch.nan])}, "layer 1's K scale comes with an offset of nan"),
        ({f"{module(2)}.k_proj.kv_cache_scale": torch.ones(6)}, "is for none of this model's 2 layers"),
        (
            {f"{module(0)}.fa_k.scale": torch.ones(1)},
            "layer 0 has a latent scale, but this model caches K and",
        ),
        ({"draft.1.attn.k_proj.kv_cache_scale": torch.ones(6)}, "layer 1 has scales under two names"),
    ],
)
def test_unusable_scales_are_refused_by_layer(tmp_path, changes, message):
    path = spoiled(tmp_path, changes)
    with pytest.raises(KvbatonError, match="kvbaton calibrate") as refusal:
        scales.load(path, GEOMETRY, dtype=torch.float16)
    assert str(refusal.value).startswith(f"{path}: ")
    assert message in str(refusal.value)


def test_an_offset_of_the_latent_is_refused_and_those_that_nothing_reads_are_not(tmp_path):
    geometry, one = scales.Geometry.of(LATENT), torch.ones(1, 1, dtype=torch.int8)
    assert scales.load(spoiled(tmp_path, {f"{module(1)}.fa_v.offset": one}, config=LATENT), geometry)
    with pytest.raises(KvbatonError, match="layer 1's latent scale comes with an offset of 1"):
        scales.load(spoiled(tmp_path, {f"{module(1)}.fa_k.offset": one}, config=LATENT), geometry)


@pytest.mark.parametrize("shape", [(6,), (6, 1), (1, 6), (2, 3), (2, 1, 3)])
def test_another_tools_file_needs_no_metadata_or_offsets(tmp_path, shape):
    scale = layers()[1].scales["K"].bfloat16().reshape(shape)
    path = spoiled(tmp_path, {K1 + "scale": scale, K1 + "offset": None, "other": torch.zeros(1)})
    assert listed(scales.load(path, GEOMETRY, weights=make(tmp_path / "model"))) == listed(layers())


def test_what_is_no_scale_file_is_named(tmp_path):
    def refusal(path):
        with pytest.raises(KvbatonError) as error:
            scales.load(path, GEOMETRY, weights=model)
        return str(error.value)

    model = make(tmp_path / "model")
    assert "version 2 of the scale" in refusal(spoiled(tmp_path, {}, {"kvbaton.scales.version": "2"}))
    assert "not a JSON object" in refusal(spoiled(tmp_path, {}, {"kvbaton.scales.weights": "7"}))
    assert "does not exist" in refusal(tmp_path / "absent")
    assert "is a folder with no quant_model_description.json" in refusal(model)
    assert "layer 0's K scale is missing" in refusal(model / "model-0.safetensors")
    os.mkfifo(tmp_path / "pipe")
    assert "is no file" in refusal(tmp_path / "pipe")
    whole = saved(tmp_path / "cut", model).read_bytes()
    for length in (0, 5, 100, len(whole) - 1):
        (tmp_path / "cut").write_bytes(whole[:length])
        assert "that the whole file is there" in refusal(tmp_path / "cut")


def test_a_damaged_file_gives_usable_scales_or_a_refusal(tmp_path):
    model, chance, refused = make(tmp_path / "model"), random.Random(0), 0
    whole = Path(__file__).with_name("v1-grouped.safetensors").read_bytes()
    for _ in range(300):
        data = bytearray(whole)
        data[chance.randrange(len(data))] = chance.choice(b'\0\xff019-.,"[{aF')
        (tmp_path / "scales").write_bytes(data)
        try:
            found = scales.load(tmp_path / "scales", GEOMETRY, weights=model)
        except KvbatonError:
            refused += 1
        else:
            assert all((found[layer].scales[plane] > 0).all() for layer in range(2) for plane in "KV")
    assert refused > 150


def test_a_checkpoints_own_scales_are_those_that_its_description_lists(tmp_path):
    own = scales.named_tensors(layers(), GEOMETRY)
    description = dict.fromkeys(own, "C8") | {"kv_cache_type": "C8"}
    folder = make(tmp_path / "model", weights(), own, description=description)
    assert listed(scales.load(folder, GEOMETRY)) == listed(layers())

    partial = {name: kind for name, kind in description.items() if ".0." not in name}
    (folder / "quant_model_description.json").write_text(json.dumps(partial))
    assert list(scales.load(folder, GEOMETRY, every_layer=False)) == [1]
    with pytest.raises(KvbatonError, match="layer 0's K scale is missing"):
        scales.load(folder, GEOMETRY)
    with pytest.raises(KvbatonError, match="layer 1's K scale is missing"):
        scales.load(make(tmp_path / "bare", description=partial), GEOMETRY, every_layer=False)


def test_a_draft_layer_may_have_scales(tmp_path):
    extra = {f"{module(2)}.{part}_proj.kv_cache_scale": torch.ones(6) for part in "kv"}
    geometry = scales.Geometry.of(GROUPED | {"num_nextn_predict_layers": 1})
    assert list(scales.load(spoiled(tmp_path, extra), geometry)) == [0, 1, 2]
    assert list(scales.load(spoiled(tmp_path, {}), geometry)) == [0, 1]


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "scales").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(KvbatonError, match="No space left"):
        saved(tmp_path / "scales", None)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
