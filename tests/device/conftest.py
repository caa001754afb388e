"""What `make test-device` runs. `tests/kernels/test_triton.py` and `tests/ascend` borrow from it."""

import functools

import pytest

from tests.cli.conftest import kvbaton  # noqa: F401
from tests.device import machine
from tests.device.caches import Mirrored
from tests.kernels.conftest import _one_thread  # noqa: F401


@pytest.fixture(scope="session")
def subject():
    """The class of the kernels, and their device."""
    return machine.kernels_and_device()


@pytest.fixture
def kernels(subject):
    return functools.partial(Mirrored, *subject)
