import json
import subprocess
import sys
from pathlib import Path

import pytest

ISOLATED = ["unshare", "--map-root-user", "--net"]


@pytest.mark.slow
@pytest.mark.engine(turn=9)
def test_prefill_decode_and_router_start_alone_on_different_hosts(pool, tiny):
    if subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("this machine does not let users make network namespaces")
    pool.empty()
    argv = [*ISOLATED, sys.executable, "-m", "tests.cli.two_hosts", tiny("six-heads")]
    run = subprocess.run(argv, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-6000:]
    probe = json.loads(run.stdout)
    assert (probe["verdict"], probe["received"]) == ("pass", probe["tokens"] - 1), probe
