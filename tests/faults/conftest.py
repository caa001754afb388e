import pytest

from tests.faults.baselines import Baselines
from tests.faults.fleet import START_SECONDS, Fleet, until
from tests.faults.model import cut_down


@pytest.fixture(scope="session")
def _fleet(tiny, tmp_path_factory):
    logs = tmp_path_factory.mktemp("fleet")
    print(f"The logs are in {logs}")
    fleet = Fleet(lambda: cut_down(tiny("six-heads"), tmp_path_factory.mktemp("model")), logs)
    yield fleet
    fleet.close()


@pytest.fixture
def fleet(_fleet):
    """A worker that the last test killed may still be starting: `fleet.ready` waits for those needed."""
    _fleet.wait_idle(seconds=90)
    for worker in _fleet.up():
        worker.ranks("scramble")
    programs = (_fleet.router, *_fleet.workers)
    starts = [program.log.stat().st_size for program in programs]
    yield _fleet
    _fleet.heal()
    _fleet.pace(0, _fleet.up())
    for program, start in zip(programs, starts, strict=True):
        assert b"The hand-over thread has died" not in program.log.read_bytes()[start:], program.log
        assert b"failed inside the router" not in program.log.read_bytes()[start:], program.log


@pytest.fixture(scope="session")
def baseline(_fleet):
    """`baseline(words, chat=False)`."""
    until(_fleet.plain.is_up, "the plain engine", START_SECONDS, pause=0.5)
    return Baselines(_fleet.plain).get


@pytest.fixture
def say(capsys):
    """Prints a line of figures, although the test passes."""

    def say(line):
        with capsys.disabled():
            print(f"\n{line}", end=" ")

    return say
