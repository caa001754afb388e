"""Each kind of cache that a CPU can run, between real engines of unequal TP."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import models
from tests.engine.handover import TOLERANCE, Attempt, gap, request, sent_bytes, tokens
from tests.engines import CHUNKED, Wanted, call, router, until, wait_idle
from tests.following import following

# Without AMX, vLLM's MLA cannot take a prompt in chunks, and sets its own block size.
ARGS = {"mla": (), "delta": (*CHUNKED, "--dtype", "bfloat16")}
# Between `transformers` in fp32 and an engine in bf16, or two such engines of unequal TP.
ROUNDING = {"delta": 0.15}
# Planes that a wrong answer must show to matter.
PLANES = {"mla": ("latent", "rope"), "delta": ("conv Q", "conv K", "conv V", "state", "K")}
SLOW = pytest.mark.slow


def wanted(role, model, tp=1, args=()):
    return Wanted(role, tp, model, (*ARGS.get(model, CHUNKED), *args))


def pair(model, prefill, decode, turn, *marks, blocks=None):
    sizes = [("--block-size", str(size)) for size in blocks] if blocks else [(), ()]
    both = (wanted("prefill", model, prefill, sizes[0]), wanted("decode", model, decode, sizes[1]))
    return pytest.param(
        both, id=f"{model}-{prefill}to{decode}", marks=[pytest.mark.engine(turn=turn), *marks]
    )


MLA = [pair("mla", 4, 1, 20), pair("mla", 1, 2, 21, SLOW)]
WINDOWS = [
    pair("windows", 2, 1, 22, SLOW, blocks=(32, 128)),
    pair("windows", 1, 2, 23, SLOW, blocks=(128, 32)),
    pair("sliding", 3, 2, 24, SLOW),
    pair("sliding", 1, 2, 25, SLOW),
]
SHARED = [pair("shared", 2, 1, 26, SLOW), pair("shared", 1, 4, 27, SLOW)]
DELTA = [pair("delta", 2, 1, 28), pair("delta", 1, 2, 29, SLOW, blocks=(512, 256))]
EVERY = [*MLA, *WINDOWS, *SHARED, *DELTA]


@pytest.fixture
def engines(both, pool):
    """Prefill, decode and a plain engine."""
    engines = pool.get(*both, wanted("plain", both[0].model))
    yield engines
    for engine in engines[:2]:
        engine.ranks("mend")


def check(engines, body, codec="none", sent=None):
    """As `Attempt.check`, and the first token's logprobs are also the plain engine's."""
    prefill, decode, plain = engines
    rounding, prompt = ROUNDING.get(decode.wanted.model, 0.0), body["prompt"]
    attempt = Attempt(prefill, decode, body, codec)
    answers = [attempt.check(len(prompt) - 1 if sent is None else sent, rounding)]
    answers.append(call(f"{plain.url}/v1/completions", request(prompt))[1])
    assert gap(plain, prompt, answers[1]) < TOLERANCE["none"] + rounding
    ours, theirs = (answer["choices"][0]["logprobs"]["top_logprobs"][0] for answer in answers)
    assert (
        max(abs(ours[token] - theirs[token]) for token in ours.keys() & theirs) < TOLERANCE[codec] + rounding
    )
    return attempt


def block_size(engine):
    return engine.private("/kvbaton/descriptor")[1]["block_size"]


@pytest.mark.parametrize("both", [*WINDOWS, *DELTA])
def test_a_cache_with_windows_or_states_reports_its_room_and_leaves_its_prefixes_to_a_guess(engines):
    with following(*engines[:2]) as view:
        described = [member.descriptor for member in view.members]
        assert [about.prefixes for about in described] == ["guessed", "guessed"]
        assert all(about.cache_tokens >= about.max_model_len for about in described)
        until(lambda: view.free() == [about.cache_tokens for about in described], "all the room")


@pytest.mark.parametrize("both", EVERY)
def test_prompts_at_block_edges_get_the_plain_engines_answer(engines):
    sizes = {block_size(engine) for engine in engines[:2]}
    edges = {1, 2, *(length for size in sizes for length in (size - 1, size, size + 1, 2 * size))}
    for length in sorted(edges):
        check(engines, request(tokens(length, seed=length)))
    for length in (max(sizes) + 1, 700):
        receipt = check(engines, request(tokens(length)), "c8").receipt()
    assert receipt.wire_bytes < 0.7 * receipt.raw_bytes


@pytest.mark.parametrize("both", EVERY)
def test_every_row_that_decode_reads_is_filled_or_cleared(engines):
    engines[1].ranks("poison")
    check(engines, request(tokens(610)))


@pytest.mark.parametrize("both", EVERY)
def test_the_probe_passes_and_a_misplaced_plane_shows(engines):
    prefill, decode, _ = engines
    with router([prefill], [decode]) as url:
        result = call(f"{url}/probe", {"prefill": "prefill-0", "decode": "decode-0"})[1]
    assert (result["verdict"], result["wire_bytes"] > 0) == ("pass", True), result
    for name in PLANES.get(decode.wanted.model, ("K", "V")):
        decode.ranks("misplace", name)
        attempt = Attempt(prefill, decode, request(tokens(300)))
        attempt.offer()
        bound = TOLERANCE["none"] + ROUNDING.get(decode.wanted.model, 0.0)
        assert gap(decode, attempt.body["prompt"], attempt.collect()[1]) > bound, name
        wait_idle(prefill, decode)
        decode.ranks("mend")


@pytest.mark.parametrize("both", MLA)
def test_mla_goes_once_to_each_decode_rank_and_all_of_prefills_ranks_send(engines):
    prefill, decode, _ = engines
    before = sent_bytes(prefill)
    receipt = check(engines, request(tokens(301))).receipt()
    sent = sent_bytes(prefill) - before
    one_copy = models.TINY["mla"][2]["num_hidden_layers"] * 300 * 576 * 4
    assert sum(sent) == receipt.wire_bytes == decode.wanted.tp * one_copy
    assert all(sent)


@pytest.mark.parametrize("both", WINDOWS)
def test_a_windows_bytes_stop_growing(engines):
    config = models.TINY[engines[0].wanted.model][2]
    kinds = config.get("layer_types", ["sliding_attention"] * config["num_hidden_layers"])
    window, row = config["sliding_window"], 2 * config["num_key_value_heads"] * config["head_dim"] * 4
    # At the last two, vLLM gives back the block of the window's first token as prefill ends.
    for length in (window - 1, window, window + 1, window + 127, window + 1023):
        rows = sum(min(length, window) - 1 if kind == "sliding_attention" else length - 1 for kind in kinds)
        assert check(engines, request(tokens(length))).receipt().wire_bytes == rows * row


@pytest.mark.parametrize("both", WINDOWS)
def test_a_shorter_prompt_never_hits_rows_that_lay_before_a_window(engines):
    prefill, decode, _ = engines
    first = request(tokens(700))
    check(engines, first)
    for length in (690, 650, 600):
        attempt = Attempt(prefill, decode, {**first, "prompt": first["prompt"][:length]})
        attempt.offer()
        assert gap(decode, attempt.body["prompt"], attempt.collect()[1]) < TOLERANCE["none"]
    wait_idle(prefill, decode)


@pytest.mark.parametrize("both", [*WINDOWS, *DELTA])
def test_a_longer_prompt_sends_only_what_decode_lacks(engines):
    """Decode has the first prompt's KV up to a block's end, its state or whole window there included."""
    size = block_size(engines[1])
    cached = -(-600 // size) * size if engines[1].wanted.model == "delta" else 128
    first = request(tokens(cached + 1))
    check(engines, first)
    for extra in (50, 400):
        longer = {**first, "prompt": first["prompt"] + tokens(extra, seed=extra)}
        check(engines, longer, sent=extra)


@pytest.mark.parametrize("both", [*WINDOWS[:1], *DELTA])
def test_hand_overs_side_by_side_keep_apart_and_a_failed_one_leaves_nothing(engines):
    prefill, decode, _ = engines
    decode.ranks("fail_reads", 0, 1)
    failed = Attempt(prefill, decode, request(tokens(600)))
    failed.offer()
    failed.check_failure("could not read")
    check(engines, failed.body)

    attempts = [
        Attempt(prefill, decode, request(tokens(length, seed=length))) for length in (3, 90, 330, 520)
    ]
    with ThreadPoolExecutor(2 * len(attempts)) as threads:
        answers = threads.map(Attempt.collect, attempts)
        list(threads.map(Attempt.offer, attempts))
    bound = TOLERANCE["none"] + ROUNDING.get(decode.wanted.model, 0.0)
    for attempt, (_, answer) in zip(attempts, answers, strict=True):
        assert gap(decode, attempt.body["prompt"], answer) < bound
        assert attempt.receipt().wire_bytes
    wait_idle(prefill, decode)


@SLOW
@pytest.mark.avx512_bf16
@pytest.mark.engine(turn=29)
def test_an_fp8_cache_travels_as_it_is_and_pairs_with_no_other(pool):
    fp8 = ("--dtype", "bfloat16", "--kv-cache-dtype", "fp8")
    roles = (("prefill", 2, fp8), ("decode", 1, fp8), ("plain", 1, fp8), ("decode", 1, ()))
    prefill, decode, plain, floats = pool.get(*(wanted(role, "six-heads", *rest) for role, *rest in roles))
    for codec in ("none", "c8"):
        attempt = Attempt(prefill, decode, request(tokens(301)), codec)  # whose pieces need no padding
        attempt.offer()
        answers = (attempt.collect()[1], call(f"{plain.url}/v1/completions", attempt.body)[1])
        ours, theirs = (answer["choices"][0]["logprobs"]["top_logprobs"][0] for answer in answers)
        # Unequal TP in bf16 rounds some values to the next fp8.
        assert max(abs(ours[token] - theirs[token]) for token in ours.keys() & theirs) < 0.5
        assert attempt.receipt().wire_bytes == 300 * 3 * 2 * 6 * 32
    refused = Attempt(prefill, floats, request(tokens(300)))
    refused.offer()
    refused.check_failure("float8_e4m3fn")
