"""The commands against stand-ins for the engines, which start at once and fail on demand."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest

from tests.cli.commands import eventually


def test_serve_probes_every_worker_and_reports_the_hand_over(kvbaton, stand_ins, model):
    serve = kvbaton("serve", model, "--port", 0, "--prefill", 2, "--decode", 3, **stand_ins.env())
    serve.expect("^curl ")
    pairs = re.findall(r"Hand-over (\S+) -> (\S+) passed", serve.out)
    workers = {"prefill-0", "prefill-1", "decode-0", "decode-1", "decode-2"}
    assert {worker for pair in pairs for worker in pair} == workers
    assert set(re.findall(r"(\S+): ready", serve.out)) == workers
    assert "as c8 over tcp, 1,000 bytes (0.25 of the raw cache), 1.0 MB/s, codec error 1.00%" in serve.out
    assert "\x1b" not in serve.out


def pasted(line, **env):
    """The URL, body and headers that a shell makes of it. A function stands in for curl."""
    env |= {"PATH": os.environ["PATH"]}
    words = subprocess.check_output(f"curl() {{ printf '%s\\n' \"$@\"; }}; {line}", shell=True, env=env)
    url, _, content_type, _, body, _, authorization = words.decode().splitlines()
    return url, body, dict(header.split(": ") for header in (content_type, authorization))


@pytest.mark.parametrize(("chat", "path"), [(True, "/v1/chat/completions"), (False, "/v1/completions")])
def test_the_curl_line_works_in_a_shell_and_hides_the_key(kvbaton, stand_ins, model, chat, path):
    serve = kvbaton("serve", model, "--port", 0, "--api-key", "sesame", **stand_ins.env(chat=chat))
    url, body, headers = pasted(serve.expect("^curl .*\n")[0], KVBATON_API_KEY="sesame")
    assert json.loads(body)["model"] == str(model)
    assert httpx.post(url, content=body, headers=headers).json()["choices"][0]["text"] == f"from {path}"
    assert "sesame" not in serve.out


def test_serve_and_its_curl_line_outlast_every_key_of_a_file(kvbaton, stand_ins, model):
    keys = model / "keys"
    keys.write_text("# the team's\r\n\r\n  sesame \r\nsecond\r\n", encoding="utf-16")
    serve = kvbaton("serve", model, "--port", 0, "--api-key-file", keys, "--codec=auto", **stand_ins.env())
    line = serve.expect("^curl .*\n")[0]
    assert re.findall(r"passed: \d+ tokens as (\w+)", serve.out) == ["none", "c8"]
    url, body, first = pasted(line)
    assert httpx.post(url, content=body, headers=first).status_code == 200
    keys.write_text("rotated\n")
    eventually(lambda: httpx.post(url, content=body, headers=first).status_code == 401)
    assert httpx.post(url, content=body, headers=pasted(line)[2]).status_code == 200
    os.kill(stand_ins.started(2)[0]["pid"], signal.SIGKILL)
    serve.expect(r"^decode-0 is back\. .* as none .*\n.* as c8 ")
    assert "sesame" not in serve.out


def test_vllms_key_locks_the_router_while_workers_stay_private(kvbaton, stand_ins, model):
    env = {"VLLM_API_KEY": "sesame", "VLLM_HOST_IP": "192.0.2.1", **stand_ins.env()}
    serve = kvbaton("serve", model, "--host", "127.0.0.2", "--port", 0, "--", "--seed", "a b;$c", **env)
    url = serve.expect(r" at (http://127\.0\.0\.2:\d+/v1)")[1]
    assert httpx.get(f"{url}/models").status_code == 401
    for engine in stand_ins.started(2):
        argv, env = engine["argv"], engine["env"]
        assert argv[argv.index("--host") + 1] == env["VLLM_HOST_IP"] == "127.0.0.1"
        assert argv[-2:] == ["--seed", "a b;$c"]
        assert (env["VLLM_API_KEY"], env["VLLM_NO_USAGE_STATS"]) == ("", "1")
        assert len(env["KVBATON_SECRET"]) == 64


def test_a_manifest_reaches_the_engines_and_the_router(kvbaton, stand_ins, model, tmp_path):
    spec = {"model": str(model), "prefill": {"tensorParallel": 3}, "kvTransfer": {"codec": "none"}}
    manifest = {"apiVersion": "kvbaton.io/v1alpha1", "kind": "ModelDeployment", "spec": spec}
    (tmp_path / "chat.json").write_text(json.dumps(manifest))
    kvbaton("serve", "-f", tmp_path / "chat.json", "--port", 0, **stand_ins.env()).expect("as none over tcp")
    argvs = [engine["argv"] for engine in stand_ins.started(2)]
    assert [argv[argv.index("--tensor-parallel-size") + 1] for argv in argvs] == ["1", "3"]


def test_a_failed_probe_stops_serve_with_the_reason(kvbaton, stand_ins, model):
    serve = kvbaton("serve", model, "--port", 0, **stand_ins.env(decode="garble"))
    assert "the hand-over prefill-0 -> decode-0 failed: decode's logprobs" in serve.error()
    assert "curl" not in serve.out
    assert not serve.processes()


@pytest.mark.parametrize("script", [{"prefill": "load", "decode": "crash"}, {"decode": "choke"}])
def test_an_engine_that_dies_at_start_stops_serve_with_its_cause_and_log(kvbaton, stand_ins, model, script):
    serve = kvbaton("serve", model, "--port", 0, **stand_ins.env(**script))
    line = serve.error()
    assert "decode-0 stopped: the [bold] cache is odd: mend it" in line
    assert "Starting to load model" in Path(re.search(r"its log: (.*)\)", line)[1]).read_text()
    assert not serve.processes()


@pytest.mark.parametrize(
    ("name", "doing", "number"),
    [
        ("serve", "load", signal.SIGINT),
        ("serve", "load", signal.SIGHUP),
        ("serve", "load", signal.SIGKILL),
        ("serve", "serve", signal.SIGTERM),
        ("serve", "serve", signal.SIGKILL),
        ("prefill", "load", signal.SIGTERM),
        ("decode", "load", signal.SIGKILL),
    ],
)
def test_no_process_outlives_the_command(kvbaton, stand_ins, model, name, doing, number):
    under = ["env", "--default-signal"]  # the tests may themselves be under nohup
    command = kvbaton(name, model, "--port", 0, under=under, **stand_ins.env(prefill=doing, decode=doing))
    engines = stand_ins.started(2 if name == "serve" else 1)
    command.expect("^curl " if doing == "serve" else "loading weights|Starting to load")
    assert [process.name() for process in command.processes()].count("sh") >= len(engines)

    os.killpg(command.process.pid, number)  # to the group, as a terminal does
    if number == signal.SIGKILL:
        eventually(lambda: not command.processes())
    else:
        assert command.process.wait(60) == 0
        assert not command.processes()
    assert not command.err


def test_under_nohup_serve_outlives_its_terminal(kvbaton, stand_ins, model):
    serve = kvbaton("serve", model, "--port", 0, under=["nohup"], **stand_ins.env())
    url = serve.expect(r" at (http://\S+)/v1")[1]
    os.killpg(serve.process.pid, signal.SIGHUP)
    with pytest.raises(subprocess.TimeoutExpired):
        serve.process.wait(2)
    assert httpx.get(f"{url}/ready").is_success


@pytest.mark.slow
def test_grandchildren_that_ignore_sigterm_are_killed_despite_a_second_ctrl_c(kvbaton, stand_ins, model):
    serve = kvbaton("serve", model, "--port", 0, **stand_ins.env(deaf=True))
    serve.expect("^curl ")
    serve.process.send_signal(signal.SIGINT)
    eventually(lambda: not psutil.pid_exists(stand_ins.started(2)[0]["pid"]))
    serve.process.send_signal(signal.SIGINT)
    assert serve.process.wait(60) == 0
    assert not serve.processes()


def test_parts_started_alone_find_each_other(kvbaton, stand_ins, model):
    flags = []
    for role, host in (("prefill", "127.0.0.2"), ("decode", "127.0.0.3")):
        worker = kvbaton(role, model, "--host", host, "--port", 0, KVBATON_SECRET="s", **stand_ins.env())
        flags += [f"--{role}", worker.expect(rf" at http://({host}:\d+)")[1]]
    router = kvbaton("router", *flags, "--codec", "none", "--port", 0, KVBATON_SECRET="s")
    url = router.expect(r" at (http://\S+)/v1")[1]
    eventually(lambda: httpx.get(f"{url}/ready").is_success)
    probe = httpx.post(f"{url}/probe", json={"prefill": "prefill-0", "decode": "decode-0"}).json()
    assert (probe["verdict"], probe["codec"]) == ("pass", "none")
    assert [engine["env"]["VLLM_HOST_IP"] for engine in stand_ins.started(2)] == ["127.0.0.3", "127.0.0.2"]


@pytest.mark.parametrize(
    ("host", "secret", "warned"),
    [("0.0.0.0", None, True), ("0.0.0.0", "s", False), ("127.0.0.1", None, False)],
)
def test_a_reachable_worker_warns_when_it_has_no_secret(kvbaton, stand_ins, model, host, secret, warned):
    env = {"VLLM_HOST_IP": "127.0.0.1", "KVBATON_SECRET": secret, **stand_ins.env(decode="load")}
    worker = kvbaton("decode", model, "--host", host, "--port", 0, **env)
    worker.expect("^Loading ")
    assert ("warning: KVBATON_SECRET is not set" in worker.err) == warned
