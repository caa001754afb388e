"""The `top` command itself, against a real router: through a pipe, and on a terminal."""

import contextlib
import json
import os
import pty
import select
import signal
import subprocess
import sys
import termios

import pytest

from kvbaton.cli.top import watch
from kvbaton.errors import KvbatonError
from kvbaton.router.workers import census
from tests.router.rig import eventually

TAKEN, GIVEN_BACK = "\x1b[?1049h", "\x1b[?1049l"  # the alternate screen


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    monkeypatch.setattr(census, "SHARED_SECONDS", 0)
    monkeypatch.setattr(census, "PATIENCE_SECONDS", 8)


def test_a_pipe_gets_one_plain_report_and_json_the_same_workers(start, capsys):
    url = start(api_key="key").url
    watch.run(url, "key", 0.05, as_json=False)
    lines = capsys.readouterr().out.splitlines()
    assert all(line.isascii() and line.isprintable() for line in lines)
    assert [line.split("  ")[0] for line in lines[2:-1]] == [
        *("WORKER", "all prefill", "all decode", "prefill-0", "decode-0")
    ]
    watch.run(url, "key", 0.05, as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert [each["id"] for each in report["workers"]] == ["prefill-0", "decode-0"]
    assert report["totals"]["decode"]["figures"]["handovers_per_second"] == 0
    for key, message in ((None, "needs an API key"), ("wrong", "refuses the API key")):
        with pytest.raises(KvbatonError, match=message):
            watch.run(url, key, 0.05, as_json=False)


def test_an_engine_is_told_from_a_router(rig):
    with pytest.raises(KvbatonError, match="give the URL of kvbaton's router"):
        watch.run(rig.decode.url, None, 0.05, as_json=False)


class Terminal:
    def __init__(self, url):
        self.outer, self.inner = pty.openpty()
        termios.tcsetwinsize(self.inner, (24, 80))
        self.modes, self.text = termios.tcgetattr(self.inner), ""
        self.process = subprocess.Popen(
            [sys.executable, "-m", "kvbaton", "top", url, "--interval", "1"],
            stdin=self.inner,
            stdout=self.inner,
            stderr=self.inner,
            env=os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"},
        )

    def expect(self, wanted):
        """Reads on to the end of the next `wanted`."""

        def has_come():
            while select.select([self.outer], [], [], 0)[0]:
                self.text += os.read(self.outer, 2**16).decode(errors="replace")
            return wanted in self.text

        eventually(has_come, 60)
        self.text = self.text.partition(wanted)[2]

    def is_as_it_was(self):
        return termios.tcgetattr(self.inner) == self.modes

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.outer)
        os.close(self.inner)


@pytest.mark.parametrize(
    "end",
    [
        pytest.param(lambda on: os.write(on.outer, b"q"), id="q"),
        pytest.param(lambda on: on.process.send_signal(signal.SIGINT), id="ctrl-c", marks=pytest.mark.slow),
    ],
)
def test_it_outlives_its_router_and_gives_the_terminal_back(rig, end):
    with contextlib.closing(Terminal(rig.url)) as terminal:
        terminal.expect(TAKEN)
        terminal.expect("decode-0")
        assert not terminal.is_as_it_was()
        rig.close().result(20)
        terminal.expect("s old, retrying")
        terminal.expect("decode-0")
        end(terminal)
        terminal.expect(GIVEN_BACK)
        assert (terminal.process.wait(60), terminal.is_as_it_was()) == (0, True)
