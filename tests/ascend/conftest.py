"""The real vllm-ascend, on a stand-in for its device. Only `make test-ascend` collects this folder."""

import importlib
import os
from unittest import mock

import pytest

from tests.ascend import operators  # noqa: F401  (installs the device, and gives its operators bodies)


def pytest_itemcollected(item):
    item.add_marker("ascend")


@pytest.fixture(scope="session")
def vllm_ascend(tmp_path_factory):
    """vLLM with its plugins loaded, which takes a while."""
    # It writes a log and a profiler's settings under the home that it finds when it is imported.
    with mock.patch.dict(os.environ, HOME=str(tmp_path_factory.mktemp("home"))):
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        settled = dict(os.environ)
    os.environ.update(settled | {"HOME": os.environ["HOME"]})


@pytest.fixture(scope="session")
def handover(vllm_ascend):
    """That module, which can be imported only now."""
    return importlib.import_module("tests.ascend.handover")
