"""The real vllm-ascend, on a stand-in for its device. Only `make test-ascend` collects this folder."""

import importlib
from unittest import mock

import pytest

from tests.ascend import operators  # noqa: F401  (installs the device, and gives its operators bodies)


def pytest_itemcollected(item):
    item.add_marker("ascend")


@pytest.fixture(scope="session")
def vllm_ascend(tmp_path_factory):
    """vLLM with its plugins loaded, which takes a while."""
    from vllm.plugins import load_general_plugins
    from vllm_ascend import logger

    # It would write its logs and a profiler's settings under the user's home.
    logger._setup_file_logging = lambda folder=None: None
    with mock.patch("pathlib.Path.home", return_value=tmp_path_factory.mktemp("home")):
        load_general_plugins()


@pytest.fixture(scope="session")
def handover(vllm_ascend):
    """That module, which can be imported only now."""
    return importlib.import_module("tests.ascend.handover")
