import contextlib
import json

import pytest

from kvbaton.cli.main import app
from tests.bench.server import Server, running


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(running(Server(*args, **options)))


class Ran:
    def __init__(self, status, out, err):
        self.status, self.out, self.err = status or 0, out, err

    @property
    def report(self):
        return json.loads(self.out)

    @property
    def results(self):
        return self.report["servers"][0]["results"]


@pytest.fixture
def bench(capsys, monkeypatch):
    """The command in this process, which spares each test an interpreter's start."""
    for name in ("KVBATON_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)

    def run(*args):
        capsys.readouterr()
        return Ran(app(["bench", *map(str, args)], standalone_mode=False), *capsys.readouterr())

    return run
