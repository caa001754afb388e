import contextlib
import json
import os
import re
import signal
import socket
import sys
from xml.etree import ElementTree

import pytest
from aiohttp import web

from kvbaton.errors import KvbatonError
from tests.bench.server import DONE, event, events, hang, prompt_of, token

QUICK = ("--num-prompts", 8, "--request-rate", 500, "--input-len", 40, "--output-len", 6)
ANY_PACE = ("--goodput", "e2el:600000")


def refuse(status, message="no"):
    return web.json_response({"error": {"message": message}}, status=status)


def test_servers_stand_side_by_side_and_failures_stay_in_the_count(serve, bench):
    def troubled(body):
        return {2: refuse(429), 3: refuse(429), 4: refuse(500, "[red]\x1b[0m")}.get(
            len(bad.bodies), events(body)
        )

    good, bad = serve(), serve(troubled, models=[{"id": "[b]x\x1b"}])
    ran = bench(good.url, f"{bad.url.removeprefix('http://')}/v1/", *QUICK, *ANY_PACE)
    table = {cells[0]: cells[1:] for line in ran.out.splitlines() if (cells := re.split(r"  +", line))}
    assert ran.out.splitlines()[2].split() == [good.url, bad.url]
    assert table["Model"] == ["tiny", "[b]x"]
    assert (table["Sent"], table["Refused (429)"], table["Failed"]) == (["8", "8"], ["0", "2"], ["0", "1"])
    assert table["Good"] == ["8 (100.0%)", "5 (62.5%)"]
    assert f"{bad.url}: 1 failed: HTTP 500: [red] [0m\n" in ran.err
    assert f"{bad.url}: a request failed, and the run goes on: HTTP 500" in ran.err
    assert "\x1b" not in ran.out + ran.err
    assert ran.status == 0


def test_two_servers_fit_80_columns_and_their_models_name_stays_text(serve, bench):
    server = serve(models=[{"id": "HuggingFaceTB/SmolLM2-135M-Instruct\x1b$_$"}])
    lines = bench(server.url, server.url, *QUICK).out.splitlines()
    assert max(map(len, lines)) <= 80
    assert lines[2] == "HuggingFaceTB/SmolLM2-135M-Instruct $_$ at /v1/completions"


def test_a_traces_prefixes_are_shared_within_a_run_and_with_no_other(serve, bench, tmp_path):
    rows = [(0, 1100, [0, 1, 2]), (9000, 1200, [0, 1, 3]), (20000, 600, [0, 4]), (10**9, 1, [5])]
    lines = ({"timestamp": t, "input_length": n, "output_length": 8, "hash_ids": ids} for t, n, ids in rows)
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    server, flags = serve(), ("--trace", trace, "--speed-up", 1000, "--shrink", 4, "--num-prompts", 3)
    assert bench(server.url, server.url, *flags, "--json").report["load"]["span_s"] == 0.02
    bench(server.url, *flags)
    sent = [prompt_of(body).split() for body in server.bodies if body["max_tokens"] == 2]
    runs = [sorted(sent[start : start + 3], key=len) for start in (0, 3, 6)]
    for short, middle, long in runs:
        assert (len(short), len(middle), len(long)) == (150, 275, 300)
        assert middle[:256] == long[:256]
        assert middle[:128] == short[:128]
        assert middle[128:144] != short[128:144]
        assert middle[256:272] != long[256:272]
    assert len({tuple(run[0][:8]) for run in runs}) == 3


def test_all_servers_get_requests_that_fit_the_smallest_with_its_template(serve, bench):
    large = serve(models=[{"id": "a", "max_model_len": 1000}])
    small = serve(lambda body: events(body, added=5), models=[{"id": "b", "max_model_len": 30}])
    ran = bench(large.url, small.url, *QUICK, "--json")
    assert [each["results"]["total_input_tokens"] for each in ran.report["servers"]] == [8 * 24] * 2
    assert ran.report["load"]["cut"] == 8
    assert "8 of 8 requests are cut to fit 30 tokens" in ran.err


@pytest.mark.parametrize(
    "unknown",
    [{"ignore_eos"}, {"stream_options"}, {"ignore_eos", "stream_options"}, {"ignore_eos", "max_tokens"}],
)
def test_a_strict_server_with_only_chat_is_asked_in_a_form_that_it_takes(serve, bench, unknown):
    def answer(body):
        return refuse(400) if unknown & set(body) else events(body, None if body.get("ignore_eos") else 2)

    ran = bench(serve(answer, routes=["chat/completions"], models=[]).url, *QUICK, "--model", "m", "--json")
    short = "ignore_eos" in unknown
    assert (ran.results["completed"], ran.results["total_output_tokens"]) == (8, 16 if short else 48)
    assert ("8 answers ended early, since it does not take ignore_eos" in ran.err) == short


@pytest.mark.parametrize("count", [-1, 0, 10**400], ids=["negative", "zero", "huge"])
def test_a_count_that_cannot_be_one_is_not_known(serve, bench, count):
    usage = event(choices=[], usage={"prompt_tokens": count, "completion_tokens": count})
    answer = [token(), token(finish="length"), usage, DONE]
    server = serve(lambda _: answer, models=[{"id": "m", "max_model_len": count}])
    ran = bench(server.url, *QUICK, "--json")
    assert (ran.results["total_input_tokens"], ran.results["total_output_tokens"]) == (8 * 40, 8 * 6)


@pytest.mark.parametrize(("events", "finish", "tokens"), [(2, "length", 6), (2, "stop", 2), (6, "length", 6)])
def test_tokens_that_a_server_does_not_count_are_estimated_with_a_warning(
    serve, bench, events, finish, tokens
):
    ran = bench(
        serve(lambda _: [*[token()] * (events - 1), token(finish=finish), DONE]).url, *QUICK, "--json"
    )
    assert (ran.results["total_output_tokens"], ran.results["short"]) == (8 * tokens, 8 * (tokens < 6))
    assert ("did not count the tokens of 8 answers" in ran.err) == (events < 6)


def test_an_adapters_requests_are_cut_to_its_parents_length(serve, bench):
    models = [{"id": "base", "max_model_len": 30}, {"id": "lora", "parent": "base", "max_model_len": None}]
    assert "cut to fit 30 tokens" in bench(serve(models=models).url, *QUICK, "--model", "lora").err


def test_the_load_is_announced_and_a_trace_that_is_too_short_is_named(serve, bench, tmp_path):
    rows = ({"timestamp": at, "input_length": 4, "output_length": 2} for at in (0, 100))
    (trace := tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    ran = bench(url := serve().url, "--trace", trace, "--num-prompts", 100)
    assert ran.err.splitlines()[:2] == [
        "kvbaton: warning: --num-prompts is 100, and the trace has only 2",
        f"Sending {url} 2 requests in 0.1 s.",
    ]


def test_a_server_that_refuses_everything_is_quoted(serve, bench):
    server = serve(lambda body: refuse(429, "slow down") if server.load else events(body))
    ran = bench(server.url, *QUICK)
    assert f"{server.url}: 8 refused: HTTP 429: slow down\n" in ran.err
    assert (ran.status, ran.err.endswith(f"{server.url} completed no request\n")) == (1, True)


@pytest.mark.parametrize("full", [False, True], ids=["reader gone", "disk full"])
def test_the_plot_outlives_standard_output(serve, bench, monkeypatch, tmp_path, full):
    reading, writing = os.pipe()
    os.close(reading)
    outcome = pytest.raises(KvbatonError, match="No space left") if full else contextlib.nullcontext()
    with open(writing, "w") as pipe, open("/dev/full", "w") as disk, monkeypatch.context() as patch, outcome:
        patch.setattr(sys, "stdout", disk if full else pipe)
        bench(serve().url, *QUICK, "--plot", tmp_path / "a.svg")
    assert (tmp_path / "a.svg").stat().st_size


@pytest.fixture
def dialled(monkeypatch):
    """The servers that the command would load. Nothing is left that could look a name up."""
    urls = []

    def no_lookup(*args, **_):
        pytest.fail(f"a name was looked up: {args}")

    monkeypatch.setattr(socket, "getaddrinfo", no_lookup)
    monkeypatch.setattr("aiohttp.TCPConnector._resolve_host", no_lookup)  # uvloop has a resolver of its own
    monkeypatch.setattr("kvbaton.cli.bench.compare", lambda given, *_: urls.extend(given))
    return urls


@pytest.mark.parametrize("slip", ["e2e:5000", "tpot=50", "tpot 50", "p99.itl:50", "tpot:50 e2e:5s"])
@pytest.mark.parametrize("flag", ["--goodput ttft:500", "--goodput=ttft:500"])
def test_a_mistyped_limit_is_refused_and_never_taken_for_a_host(bench, dialled, flag, slip):
    with pytest.raises(KvbatonError, match=r"--goodput has .*: give ttft, itl, tpot or e2el"):
        bench("127.0.0.1:1", *flag.split(), *slip.split())
    assert not dialled


def test_servers_may_stand_on_either_side_of_the_limits(bench, dialled):
    after = ["localhost:2", "127.0.0.1:3/v1", "[::1]:4", "http://b:5"]
    bench("a:1", "--goodput", "ttft:500", "tpot:50", *after, "--json", "c:6", "itl:9")
    assert dialled == ["a:1", *after, "c:6"]


def test_a_server_that_completes_nothing_is_reported_and_fails_the_command(serve, bench, tmp_path):
    server = serve(lambda body: refuse(503) if server.load else events(body), models=[{"id": "$x_$\x1b"}])
    ran = bench(server.url, *QUICK, "--json", "--plot", tmp_path / "a.svg")
    assert (ran.status, ran.results["failed"], ran.results["ttft_ms"]) == (1, 8, None)
    texts = set(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert {f"{server.url}: 0.0% good", "$x_$  at /v1/completions"} <= texts


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_run_that_is_stopped_reports_what_had_ended(serve, bench, number):
    def answer(body):
        if len(second.load) == 1:
            os.kill(os.getpid(), number)
        return [token(), hang] if second.load else events(body)

    first, second, third = serve(), serve(answer), serve()
    ran = bench(first.url, second.url, third.url, *QUICK, *ANY_PACE, "--json")
    whole, stopped = (each["results"] for each in ran.report["servers"])
    assert (whole["good"], stopped["good"]) == (8, 0)
    assert stopped["unfinished"] == stopped["sent"] > 0
    assert (ran.status, ran.report["interrupted"], third.load) == (128 + number, True, [])


def test_limits_may_be_written_as_for_vllm(serve, bench):
    ran = bench(
        serve().url, *QUICK, "--json", "--goodput", "ttft:0.001", "TPOT:50", "--goodput", "itl:2s,e2el:9ms"
    )
    assert ran.report["limits_ms"] == {"ttft": 0.001, "tpot": 50, "itl": 2000, "e2el": 9}
    assert (ran.results["completed"], ran.results["good"]) == (8, 0)


def test_a_server_that_cannot_be_used_is_named_before_any_gets_load(serve, bench):
    good, locked = serve(), serve(key="right")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        for args, message in {
            (f"127.0.0.1:{silent.getsockname()[1]}",): "cannot reach",
            (locked.url,): "needs an API key",
            (locked.url, "--api-key", "wrong"): "refuses the API key",
            (serve(models=[]).url,): "lists no model .* give --model",
            (serve(lambda _: refuse(404, "unknown")).url, "--model", "x"): r"404: unknown\).* one of tiny",
        }.items():
            with pytest.raises(KvbatonError, match=message):
                bench(good.url, *args, *QUICK)
    assert len(good.bodies) == 5
    assert bench(locked.url, *QUICK, "--api-key", "right", "--json").results["completed"] == 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--request-rate 0", "--request-rate is 0"),
        ("--request-rate nan", "--request-rate is nan"),
        ("--timeout -1", "--timeout is -1"),
        ("--trace t --speed-up inf", "--speed-up is inf"),
        ("--trace t --input-len 9", "--input-len is for a synthetic load"),
        ("--trace absent", "Cannot read the trace absent"),
        ("--shrink 4", "--shrink is for a trace"),
        ("--input-len 8 --prefix-len 9", "is part of each prompt"),
        ("--model a\udcff", "printable"),
        ("--goodput 500", "--goodput has '500'"),
        ("--goodput ttft:0", "--goodput has 'ttft:0'"),
        ("--goodput ttft:1 ttft:2", "ttft twice"),
        ("--plot a.txt", "ends in .png"),
        ("--plot absent/a.png", "folder that exists"),
        ("--plot a.png", "needs matplotlib .*`plot` extra"),
    ],
)
def test_a_bad_flag_is_named_before_a_request_is_sent(serve, bench, monkeypatch, tmp_path, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "kvbaton.bench.plot", raising=False)
    server = serve()
    with pytest.raises(KvbatonError, match=message):
        bench(server.url, *flags.split())
    assert not server.bodies
