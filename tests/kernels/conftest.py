import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    """On a busy machine, torch's spinning threads make these many small operations several times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
