import os
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import safetensors.torch
import torch
import transformers

from kvbaton.calibration import calibrate, checkpoint, measure, scales, windows
from kvbaton.calibration.model import Model
from kvbaton.errors import KvbatonError
from kvbaton.kernels.reference import quantize
from tests.models import TOKENIZER

TOKENS = 1500
_SMALL = {"vocab_size": 49152, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(TOKENIZER)


def made(folder, tokenizer, kind, **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SMALL, **config)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def calibrated(folder, output):
    report = calibrate.calibrate("tiny", Path(folder), windows.built_in(), TOKENS, output)
    geometry = scales.Geometry.of(checkpoint.read_json(Path(folder, "config.json")))
    return report, scales.load(output, geometry, weights=Path(folder))


def test_keys_fit_after_their_norm_and_wherever_rope_turns_them(tmp_path, tokenizer):
    """One channel of the slowest pair is huge, and rope hands it to the other only far into the context."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    model = made(tmp_path / "model", tokenizer, "qwen3", **heads, max_position_embeddings=8192)
    model.model.layers[1].self_attn.k_norm.weight.data[7] = 100
    model.save_pretrained(tmp_path / "model")
    report, layers = calibrated(tmp_path / "model", tmp_path / "scales")

    assert layers[1].module == "model.layers.1.self_attn"
    assert report.measured + report.held_out == TOKENS
    assert [(cost.layer, cost.plane) for cost in report.costs] == [(0, "K"), (0, "V"), (1, "K"), (1, "V")]
    scale = layers[1].scales["K"][:, None]
    for position in (0, 5000):
        with torch.no_grad():
            output = model(torch.arange(900, 1100)[None], position_ids=position + torch.arange(200)[None])
        keys = output.past_key_values.layers[1].keys[0]
        assert (quantize(keys, 1 / scale) * scale - keys).norm() < 0.03 * keys.norm()


@pytest.mark.slow
def test_mla_gets_one_scale_for_its_normed_latent(tmp_path, tokenizer):
    sizes = {
        "kv_lora_rank": 16,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    }
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "first_k_dense_replace": 2}
    model = made(tmp_path / "model", tokenizer, "deepseek_v3", **sizes, **heads)
    model.model.layers[1].self_attn.kv_a_layernorm.weight.data.fill_(10)
    model.save_pretrained(tmp_path / "model")
    _, layers = calibrated(tmp_path / "model", tmp_path / "scales")
    # Sixteen values of unit mean square reach at most 4, and the largest of many comes close.
    for number, gain in enumerate((1, 10)):
        assert 2.5 < layers[number].scales["latent"].item() * 127 / measure.HEADROOM / gain < 4


@pytest.mark.slow
def test_learned_positions_are_not_shifted(tiny, tmp_path):
    assert not Model("tiny", Path(tiny("dense"))).rotary
    _, layers = calibrated(tiny("dense"), tmp_path / "scales")
    assert layers[2].scales["V"].shape == (4, 32)


def test_costs_are_those_of_the_quantizer_that_serves():
    values = torch.randn(2, 500, 8, generator=torch.Generator().manual_seed(0))
    values[..., 0] = 0  # a dead channel still needs a usable scale
    scale = measure.scale_for("K", measure.peaks([{(0, "K"): values[:, :5]}])[0, "K"])
    scales.check("it", scale, None, (2, 8), torch.float16)
    (cost,) = measure.costs([{(0, "K"): half} for half in values.chunk(2, 1)], {(0, "K"): scale})
    error = quantize(values, 1 / scale[:, None]) * scale[:, None] - values
    assert cost.error == pytest.approx(float(error.norm() / values.norm()), rel=1e-4)
    assert cost.clipped == pytest.approx(float((error.abs() > scale[:, None] / 2).float().mean()))
    assert cost.clipped > 0.01


def test_held_out_text_is_never_measured_even_when_it_repeats(tokenizer):
    measured, held_out = windows.draw(windows.built_in() * 3, tokenizer, 10**6, 256, rotary=True)
    assert not {window.tokens for window in measured} & {window.tokens for window in held_out}
    assert len(measured) > 3 * len(held_out) > 0
    ends = [window.position + len(window.tokens) for window in measured]
    assert (measured[0].position, max(ends)) == (0, 256)
    with pytest.raises(KvbatonError, match="has 2 tokens without its repeats, and scales need 1,024"):
        windows.draw(["Hello there"] * 5000, tokenizer, 10**6, 256, rotary=True)


@pytest.mark.parametrize(("context", "theta"), [(4096, 1e4), (40_960, 1e6), (131_072, 5e5), (1_048_576, 1e7)])
@pytest.mark.parametrize("tokens", [1024, 16_384])
def test_windows_meet_every_pair_of_channels_near_its_worst_angle(tokenizer, context, theta, tokens):
    drawn, _ = windows.draw(windows.built_in(), tokenizer, tokens, context, rotary=True)
    seen = torch.cat([window.position + torch.arange(len(window.tokens)) for window in drawn])
    speeds, phases = theta ** -torch.linspace(0, 1, 64)[:, None, None], torch.linspace(0, 3, 8)[:, None]

    def reach(positions):
        return (speeds * positions + phases).cos().abs().amax(-1)

    assert (reach(seen) * measure.HEADROOM >= reach(torch.linspace(0, context, 2000))).all()


def test_a_long_text_is_drawn_from_all_along_it(tokenizer):
    text = "".join(f"{number} " for number in range(100_000, 400_000))
    drawn, _ = windows.draw([text], tokenizer, 16_000, 8192, rotary=True)
    assert len({tokenizer.decode(window.tokens).split()[1][0] for window in drawn}) == 3


@pytest.mark.slow
def test_a_model_that_cannot_be_measured_is_refused(tiny, tmp_path, monkeypatch):
    def refusal():
        with pytest.raises(KvbatonError) as error:
            calibrated(folder, tmp_path / "scales")
        assert not (tmp_path / "scales").exists()
        return str(error.value)

    folder = shutil.copytree(tiny("two-heads"), tmp_path / "model")
    tensors, name = (
        safetensors.torch.load_file(folder / "model.safetensors"),
        "model.layers.1.self_attn.v_proj.weight",
    )
    safetensors.torch.save_file(tensors | {name: tensors[name] * torch.inf}, folder / "model.safetensors")
    assert "layer 1 of tiny has a V that is not finite" in refusal()
    del tensors[name]
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    assert f"lack {name}" in refusal()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**20))
    assert "calibrate on a larger one" in refusal()


@pytest.mark.slow
def test_scales_are_measured_once_for_the_same_files(tiny, tmp_path, monkeypatch):
    folder, runs, found = shutil.copytree(tiny("two-heads"), tmp_path / "model"), [], []
    whole = calibrate.calibrate
    monkeypatch.setattr(calibrate, "DEFAULT_TOKENS", 1024)
    monkeypatch.setattr(calibrate, "calibrate", lambda *args: (runs.append(args), whole(*args))[1])
    both = [threading.Thread(target=lambda: found.append(calibrate.recall("tiny", folder))) for _ in range(2)]
    for thread in both:
        thread.start()
    for thread in both:
        thread.join()
    assert (len(runs), found) == (1, [found[0]] * 2)

    found[0].write_bytes(found[0].read_bytes()[:-1])
    assert (calibrate.recall("tiny", folder), len(runs)) == (found[0], 2)
    os.utime(folder / "model.safetensors", ns=(0, 0))
    assert calibrate.recall("tiny", folder) != found[0]
