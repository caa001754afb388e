import pytest

from tests import engines
from tests.kimi import checkpoints


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(name)` is the folder of one of `checkpoints.CONFIGS`, made on first use."""
    folder = tmp_path_factory.mktemp("kimi")
    return lambda name: checkpoints.make(name, folder / name)


@pytest.fixture(scope="module")
def kimi(pool, checkpoint, tmp_path_factory):
    """A pool of engines whose models are those checkpoints."""
    pool.empty()
    own = engines.Pool(checkpoint, tmp_path_factory.mktemp("logs"))
    yield own
    own.empty()
