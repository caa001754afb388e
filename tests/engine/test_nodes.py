"""Engines larger than a node, on real vLLM. `two_nodes` holds the checks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]

COPIES = {"dataParallel": 2, "nodes": 2}
SHARDS = {"tensorParallel": 2, "nodes": 2}
RAY = {"executor": "ray"}
EXPERTS = {"expertParallel": True}


def both(workers):
    return {"prefill": workers, "decode": workers}


LAYOUTS = {
    "dp-to-tp": ("six-heads", {"prefill": COPIES, "decode": SHARDS}),
    "tp-to-dp": ("six-heads", {"prefill": SHARDS, "decode": COPIES}),
    "tp-on-ray": ("six-heads", both(SHARDS | RAY)),
    "dp-of-experts": ("experts", both(COPIES | EXPERTS)),
    "dp-on-ray-to-one-node": ("six-heads", {"prefill": COPIES | RAY, "decode": {"dataParallel": 2}}),
}


@pytest.mark.slow
@pytest.mark.engine(turn=9)
@pytest.mark.parametrize(("model", "layout"), LAYOUTS.values(), ids=LAYOUTS)
def test_every_rank_hands_over_between_engines_on_two_nodes(pool, tiny, tmp_path, model, layout):
    if subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("this machine does not let users make namespaces")
    pool.empty()
    script = [sys.executable, "-m", "tests.engine.two_nodes", tiny(model), tmp_path, json.dumps(layout)]
    run = subprocess.run([*ISOLATED, *script], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, f"the engines' logs are in {tmp_path}\n{run.stderr[-12000:]}"
