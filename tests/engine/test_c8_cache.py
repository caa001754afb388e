"""A float prefill and a decode whose cache stays in int8, on real engines."""

import json
from pathlib import Path

import pytest
import torch

from kvbaton.calibration import measure, scales
from kvbaton.calibration.model import Model
from kvbaton.calibration.windows import Window
from kvbaton.kernels.reference import quantize
from kvbaton.router.answering.probe import PASS_MARK
from tests.engine.handover import Attempt, gap, request, saved_cache, tokens
from tests.engines import PREFILL, PREFILL_3, Wanted, call, metrics, router, wait_idle
from tests.models import TINY

# Static scales are coarser than the codec's own. Two swapped heads move a logprob by over 1.
TOLERANCE = 0.5


def calibrated(folder, path):
    """The scales in `path`, as [layer, K or V, global head, 1, channel]. They leave no room, so some clip."""
    model = Model(folder, Path(folder))
    model.load()
    peaks = measure.peaks([model.planes(Window(tuple(tokens(1500, seed=99)), 0))])
    layers = {
        number: scales.Layer(module, {plane: peaks[number, plane] / 127 for plane in "KV"})
        for number, module in model.modules.items()
    }
    scales.save(path, layers, model.geometry, folder, Path(folder))
    return torch.stack([torch.stack(list(layer.scales.values())) for layer in layers.values()])[..., None, :]


def case(name, prefill, tp, dtype, turn, *marks):
    return pytest.param((prefill, tp, dtype), id=name, marks=[pytest.mark.engine(turn=turn), *marks])


# Each follows the tests that have started its prefill.
CASES = [
    case("1to2", PREFILL, 2, "float32", 1.5),
    case("3to2-bf16", PREFILL_3, 2, "bfloat16", 2.5, pytest.mark.slow),
    case("1to4-two-heads-fp16", Wanted("prefill", 1, "two-heads"), 4, "float16", 6.5, pytest.mark.slow),
]


@pytest.fixture(scope="module")
def wanted(tiny, tmp_path_factory):
    made = {}

    def decode(model, tp, dtype):
        if model not in made:
            path = tmp_path_factory.mktemp("scales") / "scales.safetensors"
            made[model] = path, calibrated(tiny(model), path)
        path, steps = made[model]
        fields = json.dumps({"kvCache": "c8", "kvScales": {"path": str(path)}})
        args = ("--dtype", dtype, "--block-size", "64", "--max-num-batched-tokens", "200")
        return Wanted("decode", tp, model, (*args, "--max-num-seqs", "16"), fields=fields), steps

    return decode


@pytest.fixture(params=CASES)
def c8(request, pool, wanted):
    """Prefill, decode, and the inverses of decode's scales."""
    prefill, tp, dtype = request.param
    decode, steps = wanted(prefill.model, tp, dtype)
    engines = pool.get(prefill, decode)
    yield *engines, steps.to(getattr(torch, dtype)).reciprocal()
    for engine in engines:
        engine.ranks("mend")


def clipped(engine):
    return metrics(engine.url)("kvbaton_clipped_values_total")


def test_decode_holds_the_reference_quantization_of_prefills_cache(c8, tmp_path):
    prefill, decode, inverses = c8
    heads = TINY[prefill.wanted.model][2]["num_key_value_heads"]
    for engine in (prefill, decode):
        engine.ranks("watch")
    before, received = clipped(prefill), decode.received_tokens()
    attempt = Attempt(prefill, decode, request(tokens(420)), "c8")
    attempt.offer()
    status, answer = attempt.collect()

    assert status == 200, answer
    wait_idle(prefill, decode)
    assert decode.received_tokens() - received == 419
    source, cache = (saved_cache(one, tmp_path / one.wanted.role, heads)[1] for one in (prefill, decode))
    sent, copies = source[..., :419, :], max(1, decode.wanted.tp // heads)
    assert cache.dtype == torch.int8
    assert torch.equal(cache[..., :419, :], quantize(sent, inverses))
    assert attempt.receipt().wire_bytes == pytest.approx(copies * sent.numel(), rel=0.01)  # runs are padded
    steps = (sent.to(inverses.dtype) * inverses).round()
    assert clipped(prefill) - before == copies * ((steps < -128) | (steps > 127)).sum() > 0
    # Decode computed the prompt's last token itself, and stored it under the same scales. In the first layer
    # that token's KV depends on no other's.
    own = cache[0, ..., 419, :].float() - quantize(source, inverses)[0, ..., 419, :]
    assert own.abs().mean() < 1
    assert gap(decode, attempt.body["prompt"], answer) < TOLERANCE


def test_decode_runs_a_batch_of_requests_whole_and_counts_what_it_clips(c8):
    _, decode, _ = c8
    before, prompts = clipped(decode), [tokens(length, seed=length) for length in (450, 1, 65)]
    status, answer = call(f"{decode.url}/v1/completions", request(prompts))

    assert status == 200, answer
    for prompt, choice in zip(prompts, answer["choices"], strict=True):
        assert gap(decode, prompt, {"choices": [choice]}) < TOLERANCE
    wait_idle(decode)
    assert clipped(decode) > before


def test_the_probe_passes_and_fails_two_swapped_heads_by_wide_margins(c8):
    prefill, decode, _ = c8
    pair = {"prefill": "prefill-0", "decode": "decode-0"}
    with router([prefill], [decode]) as url:
        sound = call(f"{url}/probe", pair)[1]
        prefill.ranks("swap_heads")
        swapped = call(f"{url}/probe", pair)[1]
    assert (sound["verdict"], swapped["verdict"]) == ("pass", "fail"), (sound, swapped)
    assert sound["logprob_gap"] < PASS_MARK / 2
    assert swapped["logprob_gap"] > PASS_MARK * 1.5
    wait_idle(prefill, decode)
