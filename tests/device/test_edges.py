"""The CPU kernels' own tests of extreme values and of refusals, on a device's kernels."""

import inspect

import pytest

from tests.kernels import test_refusals, test_static, test_values
from tests.kernels.test_refusals import cache  # noqa: F401

pytestmark = [pytest.mark.device, pytest.mark.slow]


def borrowed(test):
    """A copy that takes `kernels` from the fixture, and has no mark but its other parameters."""

    def copy(**arguments):
        test(**arguments)

    copy.__signature__ = inspect.signature(test)
    marks = getattr(test, "pytestmark", [])
    copy.pytestmark = [mark for mark in marks if mark.name == "parametrize" and mark.args[0] != "kernels"]
    return copy


globals().update(
    (name, borrowed(test))
    for module in (test_refusals, test_static, test_values)
    for name, test in vars(module).items()
    if name.startswith("test_") and "kernels" in inspect.signature(test).parameters
)
