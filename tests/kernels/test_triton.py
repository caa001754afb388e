"""CUDA's kernels with no GPU: run in Triton's interpreter, and compiled for an H100.

Triton is imported only in child processes, since vLLM's CPU build behaves differently where it finds it.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TRITON = ROOT / ".venv/triton"

pytestmark = pytest.mark.skipif(not TRITON.exists(), reason="scripts/setup-triton.sh installs Triton")


def with_triton(*args, **env):
    env = {**os.environ, "PYTHONPATH": str(TRITON), "TRITON_CACHE_DIR": str(TRITON / "cache"), **env}
    done = subprocess.run([sys.executable, "-m", *args], env=env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("files", "marks"),
    [
        (["test_kernels.py"], "not slow"),
        pytest.param(["test_kernels.py", "test_edges.py"], "slow", marks=pytest.mark.slow),
    ],
    ids=["quick", "slow"],
)
def test_the_device_tests_pass_in_the_interpreter(files, marks):
    paths = [f"tests/device/{name}" for name in files]
    # Those left out differ from the rest only where an NPU's or a CPU's kernels take other paths.
    chosen = ("-m", marks, "-k", "(not every_layout or second) and not (one_value and not vec)")
    with_triton("pytest", *paths, "-q", *chosen, KVBATON_TEST_DEVICE="triton", TRITON_INTERPRET="1")


@pytest.mark.slow
@pytest.mark.parametrize(
    "cache",
    [
        "cuda-nhd bfloat16 128 C8",
        "cuda-cut-blocks float16 80 C8",
        "cuda-hnd float32 512 C8",
        "cuda-hnd bfloat16 128 STATIC",
    ],
)
def test_the_compiled_kernels_move_vectors_and_round_as_the_reference_does(cache):
    kernels = json.loads(with_triton("tests.kernels.triton_ptx", *cache.split()))
    # A thread holds 16 values, so it moves a vector for each byte of a value. K and V have their own code.
    size = 4 if "float32" in cache else 2
    wire = 2 * (size + 1 if cache.endswith("C8") else 1)
    assert kernels["pack"].count("ld.global.v4.b32") >= 2 * size
    assert kernels["pack"].count("st.global.v4.b32") >= wire
    assert kernels["unpack"].count("ld.global.v4.b32") >= wire
    assert kernels["unpack"].count("st.global.v4.b32") >= wire
    for ptx in kernels.values():
        # Without `.rn`, ptxas is free to fuse a multiply and an add itself.
        inexact = re.findall(r"\b(?:fma\S*|\S+\.(?:approx|full|ftz)\S*|(?:mul|add|sub)\.f32\S*)", ptx)
        assert not inexact
    assert ("div.rn.f32" in kernels["pack"]) == cache.endswith("C8")


@pytest.mark.slow
@pytest.mark.parametrize("conv_order", ["SD", "DS"])
def test_the_kernels_of_states_indexers_and_packed_rows_compile(conv_order):
    assert set(json.loads(with_triton("tests.kernels.triton_ptx", "hybrid", conv_order))) == {
        "pack",
        "unpack",
    }
