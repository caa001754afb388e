"""Hidden states through the router, on real engines that have no tokenizer."""

import http.client
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors import safe_open

from tests import engines
from tests.engine.handover import TOLERANCE, gap, request, tokens
from tests.engine.states import error, expected, take
from tests.engines import CHUNKED, Wanted, call, metrics, until, wait_idle
from tests.router.breaking import Breaks, breaking
from tests.router.rig import counts

pytestmark = [pytest.mark.engine(turn=7), pytest.mark.slow]

LAYERS = [3, 0, 1]
BFLOAT16 = 0.1  # another token's or layer's states are off by 0.5 and more
NO_TOKENIZER = ("--skip-tokenizer-init",)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("states") / "made by the worker"


def exporting(folder, layers, tp=1, model="six-heads", args=()):
    states = {"layers": layers, "path": str(folder)}
    return Wanted("prefill", tp, model, args, deployment=json.dumps({"hiddenStates": states}))


@contextmanager
def serving(pool, folder, *wanted):
    """At the end, nothing is held and the folder has no file that a test did not take."""
    prefill, decode = pool.get(*wanted)
    with engines.router([prefill], [decode], codec="none") as url:
        yield SimpleNamespace(prefill=prefill, decode=decode, url=url, folder=folder)
        wait_idle(prefill, decode)
        until(lambda: not any(path.is_file() for path in folder.rglob("*")), "an empty folder", 5)


@pytest.fixture
def fleet(pool, folder):
    prefill = exporting(folder, LAYERS, 2, args=(*CHUNKED, *NO_TOKENIZER, "--block-size", "32"))
    with serving(pool, folder, prefill, Wanted("decode", args=NO_TOKENIZER)) as fleet:
        yield fleet


def ask(url, body):
    status, answer = call(f"{url}/v1/completions", body)
    assert status == 200, answer
    if not body.get("stream"):
        return answer
    *events, done = answer.strip().split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in events]


def check(fleet, answer, prompt, layers=LAYERS, tolerance=1e-3):
    found = take(answer["kv_transfer_params"]["hidden_states_path"], prompt)
    assert error(found, expected(fleet.prefill.folder, prompt, layers)) < tolerance


def prompts_seen(engine):
    return metrics(engine.url)("vllm:request_success_total")


@pytest.mark.parametrize("length", [2, 32, 33, 450])
def test_one_prefill_gives_both_the_states_and_the_hand_over(fleet, length):
    prompt, received, seen = tokens(length), fleet.decode.received_tokens(), prompts_seen(fleet.prefill)
    answer = ask(fleet.url, request(prompt))
    check(fleet, answer, prompt)
    assert gap(fleet.decode, prompt, answer) < TOLERANCE["none"]
    wait_idle(fleet.prefill, fleet.decode)
    assert fleet.decode.received_tokens() - received == length - 1
    assert prompts_seen(fleet.prefill) - seen == 1


def test_the_file_says_its_layers_and_is_named_by_nothing_of_the_clients(fleet):
    theirs = {"export_id": "theirs", "hidden_states_path": str(fleet.folder / "theirs")}
    answer = ask(fleet.url, request(tokens(9), request_id="../theirs", kv_transfer_params=theirs))
    path = Path(answer["kv_transfer_params"]["hidden_states_path"])
    assert path.parent == fleet.folder
    assert "theirs" not in path.name
    assert path.stat().st_mode == Path(f"{path}.lock").stat().st_mode
    with safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["layers"]) == sorted(LAYERS)
    check(fleet, answer, tokens(9))


def test_prefix_hits_on_either_side_give_the_whole_prompts_states(fleet):
    body = request(tokens(257))
    for prompt, hit in ((tokens(257), 0), (tokens(257), 256), (tokens(257) + tokens(50, seed=1), 256)):
        answer = ask(fleet.url, body | {"prompt": prompt})
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == hit
        check(fleet, answer, prompt)


def test_prompts_that_share_steps_each_get_their_own(fleet):
    prompts = [tokens(20 + 41 * n, seed=n) for n in range(10)]
    with ThreadPoolExecutor(10) as threads:
        answers = list(threads.map(lambda prompt: ask(fleet.url, request(prompt)), prompts))
    for answer, prompt in zip(answers, prompts, strict=True):
        check(fleet, answer, prompt)


def test_a_request_that_runs_whole_gets_them_too(fleet):
    first, second = tokens(40), tokens(70, seed=1)
    check(fleet, ask(fleet.url, request([7])), [7])
    check(fleet, ask(fleet.url, request(first, n=2, temperature=1)), first)
    paths = ask(fleet.url, request([first, second]))["kv_transfer_params"]["hidden_states_paths"]
    for path, prompt in zip(paths, (first, second), strict=True):
        check(fleet, {"kv_transfer_params": {"hidden_states_path": path}}, prompt)


def test_a_stream_of_token_ids_names_one_file_though_it_is_resumed(fleet):
    body = request(tokens(100), max_tokens=12, return_token_ids=True)
    whole = ask(fleet.url, body)
    check(fleet, whole, body["prompt"])
    with (
        breaking(fleet.decode, Breaks(3)) as decode,
        engines.router([fleet.prefill], [decode], codec="none") as url,
    ):
        first, *rest = ask(url, body | {"stream": True, "max_tokens": 7})
        assert counts(call(f"{url}/metrics")[1], "interruptions")["resumed"]
    check(fleet, first, body["prompt"])
    assert not any("kv_transfer_params" in event for event in rest)
    made = [token for event in (first, *rest) for token in event["choices"][0]["token_ids"]]
    assert made == whole["choices"][0]["token_ids"][:7]


def test_a_probe_passes_and_writes_nothing(fleet):
    result = call(f"{fleet.url}/probe", {"prefill": "prefill-0", "decode": "decode-0"})[1]
    assert result["verdict"] == "pass", result


def test_a_client_that_leaves_leaves_no_file(fleet):
    connection = http.client.HTTPConnection(fleet.url.removeprefix("http://"))
    body = json.dumps(request(tokens(100), max_tokens=3900))
    connection.request("POST", "/v1/completions", body, {"content-type": "application/json"})
    until(lambda: list(fleet.folder.glob("*.safetensors")), "the file")
    connection.close()


def test_a_folder_that_cannot_be_written_is_an_error_that_names_it(fleet):
    os.rename(fleet.folder, aside := f"{fleet.folder} aside")
    fleet.folder.touch()
    try:
        status, answer = call(f"{fleet.url}/v1/completions", request(tokens(40)))
    finally:
        fleet.folder.unlink()
        os.rename(aside, fleet.folder)
    assert status == 502
    assert f"prefill-0 could not write to {fleet.folder}" in answer["error"]["message"]
    check(fleet, ask(fleet.url, request(tokens(40))), tokens(40))


def test_a_hybrid_models_output_is_unchanged_and_its_states_cover_the_whole_prompt(pool, folder):
    args, layers = (*CHUNKED, *NO_TOKENIZER, "--dtype", "bfloat16"), [0, 1, 2, 4]
    # So that it cuts the same chunks: on a CPU, the other's prefix cache is turned off for it.
    plain = Wanted("prefill", 2, "delta", (*args, "--no-enable-prefix-caching"))
    wanted = exporting(folder, layers, 2, "delta", args), Wanted("decode", 1, "delta", args)
    *_, plain = pool.get(*wanted, plain)
    prompts = [tokens(length, seed=length) for length in (2, 129, 450)]
    with (
        serving(pool, folder, *wanted) as fleet,
        engines.router([plain], [fleet.decode], codec="none") as url,
    ):
        received = fleet.decode.received_tokens()
        for prompt in prompts:
            answer = ask(fleet.url, request(prompt, max_tokens=8))
            assert answer["choices"] == ask(url, request(prompt, max_tokens=8))["choices"]
            check(fleet, answer, prompt, layers, BFLOAT16)
        wait_idle(fleet.decode)
        assert fleet.decode.received_tokens() - received == 2 * sum(len(prompt) - 1 for prompt in prompts)
        # Recurrent states are written between the blocks that hold other prompts' hidden states.
        with ThreadPoolExecutor(6) as threads:
            answers = list(threads.map(lambda prompt: ask(fleet.url, request(prompt)), prompts * 2))
        for answer, prompt in zip(answers, prompts * 2, strict=True):
            check(fleet, answer, prompt, layers, BFLOAT16)
            assert gap(fleet.decode, prompt, answer) < 0.15
        whole = ask(fleet.prefill.url, request(prompts[1], max_tokens=8))
        assert gap(fleet.prefill, prompts[1], whole) < 0.15


@pytest.mark.parametrize("model", ["mla", "shared"])
def test_other_kinds_of_cache_hand_over_beside_the_states(pool, folder, model):
    prefill = exporting(folder, [1, 3], 1, model, NO_TOKENIZER)
    with serving(pool, folder, prefill, Wanted("decode", 1, model, NO_TOKENIZER)) as fleet:
        prompt = tokens(450)
        answer = ask(fleet.url, request(prompt))
        check(fleet, answer, prompt, [1, 3])
        assert gap(fleet.decode, prompt, answer) < TOLERANCE["none"]
        until(lambda: fleet.decode.received_tokens() == len(prompt) - 1, "the hand-over to be counted", 5)


def test_a_layer_out_of_range_stops_the_engine_with_the_range(pool, folder):
    with pytest.raises(AssertionError, match=r"ids \[4\] are out of range: this model's run from 0 .* to 3 "):
        pool.get(exporting(folder, [1, 4]))
