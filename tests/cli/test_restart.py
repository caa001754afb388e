"""What `serve` does when a worker fails after serving has begun, against stand-ins for the engines."""

import os
import re
import signal
from pathlib import Path

import httpx
import psutil
import pytest

from tests.cli.commands import eventually, gone


class Served:
    def __init__(self, command, stand_ins):
        self.command, self._stand_ins = command, stand_ins
        self.url = command.expect(r"^curl (http://\S+)/v1/")[1]

    def fleet(self, field):
        return {each["id"]: each[field] for each in httpx.get(f"{self.url}/fleet").json()["workers"]}

    def server(self, name):
        """The living process at a worker's address."""
        port = self.fleet("url")[name].rpartition(":")[2]
        pids = [each["pid"] for each in self._stand_ins.started() if port in each["argv"]]
        (pid,) = filter(psutil.pid_exists, pids)
        return psutil.Process(pid)

    def family(self, name):
        guard = self.server(name).parent()
        return [guard, *guard.children(recursive=True)]

    def completes(self):
        answer = httpx.post(f"{self.url}/v1/completions", json={"prompt": "Hello"}, timeout=60)
        assert answer.is_success, answer.text
        return answer.json()["choices"][0]["text"] == "from /v1/completions"

    def back(self, name, times=1):
        return self.command.expect(rf"(?:^{name} is back(.*)\n[\s\S]*?){{{times}}}")[1]

    def last_words(self):
        assert self.command.process.wait(90) == 1
        assert not self.command.processes()
        return self.command.err.splitlines()


@pytest.fixture
def serve(kvbaton, stand_ins, model):
    def start(*flags, pauses=(0.01, 0.02, 0.03, 0.04), stable=300, **env):
        (stand_ins.folder / "sitecustomize.py").write_text(
            "import sys\n"
            "if 'serve' in sys.orig_argv:\n"
            "    from kvbaton.cli import admission, backoff\n"
            f"    backoff.PAUSES, backoff.STABLE_SECONDS = {pauses}, {stable}\n"
            "    admission.RETRY_SECONDS = 0.1\n"
        )
        return Served(kvbaton("serve", model, "--port", 0, *flags, **stand_ins.env(), **env), stand_ins)

    return start


def test_a_dead_worker_alone_is_restarted_at_its_address_and_proven(serve):
    served = serve()
    urls, decode = served.fleet("url"), served.server("decode-0")
    deaths = [
        (lambda server: server.send_signal(signal.SIGUSR1), r"the \[bold\] cache is odd: mend it", 0.01),
        (lambda server: server.kill(), "it was killed by SIGKILL", 0.02),
        (lambda server: server.parent().kill(), "it was killed by SIGKILL", 0.03),  # its guard
    ]
    for count, (kill, cause, pause) in enumerate(deaths, 1):
        family = served.family("prefill-0")
        kill(served.server("prefill-0"))
        warning = rf"prefill-0 stopped: {cause}.* \(its log: (.*)\)\. Restarting it in {pause} s"
        log = Path(served.command.warned(warning)[1])
        assert "Hand-over prefill-0 -> decode-0 passed" in served.back("prefill-0", count)
        assert gone(family)
    assert served.completes()
    assert (served.fleet("url"), served.server("decode-0")) == (urls, decode)
    assert set(served.fleet("state").values()) == {"ready"}
    assert len(served.command.err.splitlines()) == len(deaths)
    first, *others = log.read_text().split("kvbaton: prefill-0 stopped")
    assert "cache is odd" in first
    assert ["Starting to load model" in run for run in others] == [True] * len(deaths)


@pytest.mark.slow
def test_a_frozen_worker_is_ended_whole_and_so_is_a_restart_that_hangs(serve, stand_ins):
    served = serve("--split", "never", KVBATON_STALL_SECONDS="2")
    stand_ins.from_now_on(decode="load")
    family = served.family("decode-0")
    for process in family:
        process.suspend()
    served.command.warned("decode-0 stopped: its engine did not answer for 2 s")
    stand_ins.started(2)
    stand_ins.from_now_on()
    assert gone(family)
    served.command.warned(r"decode-0 stopped: it was still fetching and loading weights after \d+ s")
    assert served.back("decode-0") == ""
    assert served.completes()


def test_a_crash_loop_ends_serve_with_the_cause_and_the_log(serve, stand_ins):
    served = serve(pauses=(0.01, 0.02))
    stand_ins.from_now_on(decode="crash")
    served.server("decode-0").kill()
    *warnings, error = served.last_words()
    assert [line.rpartition(" in ")[2] for line in warnings] == ["0.01 s", "0.02 s"]
    said = r"kvbaton: error: decode-0 failed 3 times in a row.*: the .bold. cache is odd.*\(its log: (.*)\)"
    assert Path(re.fullmatch(said, error)[1]).read_text().count("Starting to load model") == 3


def test_a_restarted_worker_that_fails_its_probe_gets_no_traffic(serve, stand_ins):
    served = serve(pauses=(0.01,))
    stand_ins.from_now_on(decode="garble")
    served.server("decode-0").kill()
    served.command.warned("decode-0 stopped")
    states = set()
    with httpx.Client() as client, pytest.raises(httpx.TransportError):
        eventually(lambda: states.add(client.get(f"{served.url}/fleet").json()["workers"][1]["state"]))
    assert "unverified" in states
    assert "ready" not in states
    assert "the hand-over prefill-0 -> decode-0 failed: decode's logprobs" in served.last_words()[-1]


@pytest.mark.slow
def test_a_peer_that_dies_in_the_probe_is_not_held_against_the_restarted_worker(serve, stand_ins):
    served = serve()
    served.server("prefill-0").send_signal(signal.SIGALRM)  # it chokes on its next request
    stand_ins.from_now_on(prefill="load")
    served.server("decode-0").kill()
    assert "will be probed when a peer is ready" in served.back("decode-0")
    assert served.completes()

    stand_ins.started(4)
    stand_ins.from_now_on()
    served.server("prefill-0").kill()
    served.back("prefill-0")
    served.command.expect(r"will be probed.*\n(.*\n)*Hand-over prefill-0 -> decode-0 passed")
    assert served.command.err.count("decode-0 stopped") == 1


@pytest.mark.slow
def test_a_worker_that_served_for_long_starts_its_count_anew(serve):
    served = serve(pauses=(0.01,), stable=0)
    for count in (1, 2):
        served.server("decode-0").kill()
        served.back("decode-0", count)
    assert served.command.err.count("Restarting it in 0.01 s") == 2


@pytest.mark.slow
def test_the_only_worker_is_missed_with_a_quick_error_and_then_serves_again(serve, stand_ins):
    served = serve("--split", "never")
    stand_ins.from_now_on(decode="load")
    served.server("decode-0").kill()
    stand_ins.started(2)
    eventually(lambda: httpx.get(f"{served.url}/ready").status_code == 503)
    assert httpx.post(f"{served.url}/v1/completions", json={"prompt": "Hello"}).status_code == 503
    stand_ins.from_now_on()
    served.server("decode-0").kill()
    served.back("decode-0")
    assert served.completes()


@pytest.mark.parametrize(
    ("pause", "number"),
    [
        pytest.param(600, signal.SIGINT, id="Ctrl-C in the pause"),
        pytest.param(600, signal.SIGTERM, id="SIGTERM in the pause", marks=pytest.mark.slow),
        pytest.param(0, signal.SIGINT, id="Ctrl-C as it loads", marks=pytest.mark.slow),
        pytest.param(0, signal.SIGTERM, id="SIGTERM as it loads", marks=pytest.mark.slow),
    ],
)
def test_a_stop_during_a_restart_leaves_no_process(serve, stand_ins, pause, number):
    served = serve(pauses=(pause,))
    stand_ins.from_now_on(prefill="load")
    served.server("prefill-0").kill()
    served.command.warned("prefill-0 stopped")
    stand_ins.started(2 if pause else 3)
    assert served.completes()
    os.killpg(served.command.process.pid, number)
    assert served.command.process.wait(30) == 0
    assert not served.command.processes()
    assert len(served.command.err.splitlines()) == 1


@pytest.mark.slow
def test_ctrl_c_while_a_failed_worker_is_being_ended_waits_for_its_last_process(serve, stand_ins):
    stand_ins.from_now_on(deaf=True)
    served = serve("--split", "never", KVBATON_STALL_SECONDS="2")
    served.server("decode-0").suspend()
    served.command.warned("decode-0 stopped")
    served.command.process.send_signal(signal.SIGINT)
    assert served.command.process.wait(60) == 0
    assert not served.command.processes()
    assert len(stand_ins.started()) == 1
