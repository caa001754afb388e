"""The portable model in a plain engine, against the reference."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.engines import CHUNKED, MODEL, Wanted, call, metrics
from tests.kimi.answers import BLOCK, EXACT, ask, body, cached, gap, generated

pytestmark = pytest.mark.engine(turn=90)

LENGTHS = (1, 2, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK + 1, 600)
CHANNELS_FIRST = (("VLLM_SSM_CONV_STATE_LAYOUT", "DS"),)


def slow(name, wanted):
    return pytest.param(wanted, id=name, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "wanted",
    [
        pytest.param(Wanted("plain", 1, "k3", CHUNKED), id="k3"),
        slow("kimi-linear-tp2", Wanted("plain", 2, "linear", CHUNKED, CHANNELS_FIRST)),
        slow("nested-tp4", Wanted("plain", 4, "k3-nested", CHUNKED)),
    ],
)
def test_a_batch_has_the_references_logprobs_cold_and_from_the_prefix_cache(kimi, wanted):
    (engine,) = kimi.get(wanted)
    bodies = [body(length) for length in LENGTHS]
    with ThreadPoolExecutor(len(bodies)) as threads:
        cold, warm = (list(threads.map(partial(ask, engine.url), bodies)) for _ in range(2))
    for asked, first, second in zip(bodies, cold, warm, strict=True):
        assert gap(engine.folder, asked, first) < EXACT
        assert gap(engine.folder, asked, second) < EXACT
        assert generated(first) == generated(second)
    hits = [(length - 1) // BLOCK * BLOCK for length in LENGTHS]
    assert ([cached(answer) for answer in cold], [cached(answer) for answer in warm]) == (
        [0] * len(hits),
        hits,
    )
    computed = metrics(engine.url)("vllm:prompt_tokens_by_source_total", source="local_compute")
    assert computed == 2 * sum(LENGTHS) - sum(hits)


@pytest.mark.slow
def test_an_image_is_refused(kimi):
    (engine,) = kimi.get(Wanted("plain", 4, "k3-nested", CHUNKED))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    status, answer = call(
        f"{engine.url}/v1/chat/completions",
        {"model": MODEL, "messages": [{"role": "user", "content": [image]}]},
    )
    assert status == 400
    assert "is not a multimodal model" in answer["error"]["message"]
