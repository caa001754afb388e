import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests import engines, models

# For every vLLM that a test imports or starts: no usage reports, and no probe for an outside address.
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if "avx512_bf16" not in Path("/proc/cpuinfo").read_text():
        absent = [item for item in items if item.get_closest_marker("avx512_bf16")]
        config.hook.pytest_deselected(items=absent)
        items[:] = [item for item in items if item not in absent]
    items.sort(key=_turn)


def _turn(item):
    """Quick tests first. Then the engine tests, by `engine(turn=N)`, so those that share engines meet."""
    marker = item.get_closest_marker("engine")
    return marker.kwargs.get("turn", 0) if marker else -1


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"A skip is a failure in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(name)` is the folder of one of `models.TINY`, made on first use."""
    folder = tmp_path_factory.mktemp("models")
    return lambda name: models.make(name, folder / name)


@pytest.fixture(scope="session")
def pool(tiny, tmp_path_factory):
    """Real vLLM servers, kept between tests. Call `pool.empty()` before starting any by other means."""
    pool = engines.Pool(tiny, tmp_path_factory.mktemp("logs"))
    yield pool
    pool.empty()
