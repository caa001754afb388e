"""One worker as a pod runs it: its probes, its drain, and its watch on the engine's progress."""

import os
import re
import signal
import socket
import subprocess
import time

import httpx
import psutil
import pytest

from kvbaton.protocol.cluster import SETTLE_SECONDS
from tests.cli.commands import eventually

BUSY = {"kvbaton_requests_open": 1, "kvbaton_requests_unfinished": 1, "vllm:num_requests_running": 1}


@pytest.fixture
def worker(kvbaton, stand_ins, model):
    def start(*flags, doing="serve", **env):
        env |= stand_ins.env(decode=doing)
        started = kvbaton("decode", model, "--port", 0, "--control-port", 0, *flags, **env)
        started.reach("ready" if doing == "serve" else "loading")
        return started

    return start


def test_a_drain_leaves_rotation_at_once_and_outlasts_the_work(worker, stand_ins):
    decode = worker("--drain-seconds", 120)
    url = decode.expect(r" at (http://\S+)")[1]
    decode.process.terminate()
    decode.reach("draining", SETTLE_SECONDS - 1)
    time.sleep(2)  # it is idle, yet a router that has not heard may still send this:
    stand_ins.report({"kvbaton_requests_open": 1})
    time.sleep(SETTLE_SECONDS)
    stand_ins.report({"kvbaton_transfers_open": 1})
    time.sleep(1.5)
    assert httpx.get(f"{url}/health").is_success
    assert (stand_ins.folder / "draining").exists()  # so its descriptor tells the routers

    stand_ins.report({})
    assert decode.process.wait(30) == 0
    assert not decode.processes()
    assert not decode.err


@pytest.mark.slow
def test_a_drain_ends_on_time_and_says_what_it_cut_off(worker, stand_ins):
    stand_ins.report(BUSY)
    decode = worker("--drain-seconds", 1)
    decode.process.terminate()
    assert decode.process.wait(30) == 0
    assert f"the drain ended after {SETTLE_SECONDS + 1} s with 1 requests and 0 hand-overs open" in decode.err


@pytest.mark.parametrize(
    ("doing", "signals"),
    [("serve", [signal.SIGINT]), ("serve", [signal.SIGTERM] * 2), ("load", [signal.SIGTERM])],
)
def test_ctrl_c_a_second_signal_and_a_worker_that_is_loading_wait_for_nothing(
    worker, stand_ins, doing, signals
):
    stand_ins.report(BUSY)
    decode = worker("--drain-seconds", 600, doing=doing)
    for number in signals[:-1]:
        decode.process.send_signal(number)
        decode.reach("draining")
    decode.process.send_signal(signals[-1])
    assert decode.process.wait(30) == 0
    assert not decode.processes()


def test_a_drain_does_not_wait_out_an_engine_that_has_hung(worker, stand_ins):
    decode = worker("--drain-seconds", 600)
    stand_ins.report({"kvbaton_transfers_open": None})
    decode.process.terminate()
    assert decode.process.wait(30) == 0
    assert "the engine did not answer" in decode.err


def test_an_engine_that_dies_in_a_drain_is_a_failure(worker, stand_ins):
    decode = worker("--drain-seconds", 600)
    decode.process.terminate()
    decode.reach("draining")
    os.kill(stand_ins.started(1)[0]["pid"], signal.SIGUSR1)
    assert "decode stopped: the [bold] cache is odd" in decode.error()


@pytest.mark.slow
def test_an_engine_that_stops_making_progress_is_stopped(worker, stand_ins):
    stand_ins.report(BUSY | {"vllm:generation_tokens_total": "rising"})
    decode = worker(KVBATON_STALL_SECONDS="1")
    time.sleep(2)
    assert decode.state() == "ready"
    stand_ins.report(BUSY)
    assert "decode stopped: it had requests to run but made no progress for 1 s" in decode.error()
    assert not decode.processes()


def test_the_last_line_fits_what_kubernetes_keeps_though_a_stray_holds_the_output(kvbaton, stand_ins, model):
    env = stand_ins.env(decode="crash", detail="é" * 5000, stray=True)
    decode = kvbaton("decode", model, "--port", 0, **env)
    line = decode.error(30)
    assert len(line.encode()) < 2000
    assert re.search("the .bold. cache is oddé+ ... é+: mend it$", line)
    assert not decode.processes()


def test_peers_use_the_named_interface_and_the_api_stays_on_the_host(worker, stand_ins):
    decode = worker("--host", "127.0.0.2", "--interface", "lo")
    (engine,) = stand_ins.started(1)
    assert (engine["host"], engine["env"]["VLLM_HOST_IP"]) == ("127.0.0.2", "127.0.0.1")
    assert "Its state: http://127.0.0.2:" in decode.out


@pytest.mark.slow
def test_as_a_containers_first_process_it_reaps_orphans_and_hears_sigterm(worker, kvbaton, model):
    container = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*container, "true"]).returncode:
        pytest.skip("this machine does not let users make PID namespaces")
    decode = worker("--drain-seconds", 60, under=[*container, "sh", "-c", 'sleep 2 & exec "$@"', "sh"])
    (first,) = psutil.Process(decode.process.pid).children()
    eventually(lambda: len(first.children()) == 1, 15)  # the guard alone
    first.terminate()
    assert decode.process.wait(30) == 0

    with socket.create_server(("127.0.0.1", 0)) as hub:  # it never answers, so the checks never end
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HUB_OFFLINE": None}
        checking = kvbaton("decode", "a/b", "--port", 0, under=container, HF_HOME=str(model), **env)
        hub.settimeout(60)
        with hub.accept()[0]:
            psutil.Process(checking.process.pid).children()[0].terminate()
            assert checking.process.wait(5) == 0
