"""What an engine relies on besides the bytes: no GIL, no allocation, and no wait for the compiler."""

import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import kvbaton
from kvbaton.kernels.cpu import CpuKernels, compiled, precompile
from tests.kernels.caches import FILL, KEYS, VALUES, Cache, frame, run

ROOT = Path(__file__).parents[2]

WORKER = """
import json, numba, numpy, torch
from numba.core import event
from numba.core.runtime import _nrt_python, rtsys
from kvbaton.kernels.cpu import CpuKernels
from kvbaton.kernels.wire import FLOATS, Encoding
from tests.kernels.caches import LAYOUTS, Cache, frame, run

rows = torch.ones(2, 200, 1, 64)
caches = [Cache.holding(rows.to(dtype), layout=layout) for dtype in FLOATS for layout in LAYOUTS]
with event.install_recorder("numba:compile") as compilations:
    built = [CpuKernels(cache.planes) for cache in caches]
    _nrt_python.memsys_enable_stats()
    for cache, kernels in zip(caches, built):
        dtype = cache.storage.dtype
        kinds = Encoding.RAW, Encoding.C8, Encoding.ZERO
        runs, wire = frame(cache, [run(at, 4, 200, kind, dtype=dtype) for at in (0, 1) for kind in kinds])
        assert kernels.pack(runs, cache.blocks, wire)
        kernels.unpack(runs, cache.blocks, wire)
allocations = rtsys.get_allocation_stats().alloc
numba.njit(lambda: numpy.empty(1))()
control = rtsys.get_allocation_stats().alloc
print(json.dumps({"compilations": len(compilations.buffer), "allocations": allocations, "control": control}))
"""

# Reports whether the compiler was called, without waiting for it.
LOAD = """
import sys
from numba.core import event
from kvbaton.kernels.cpu import precompile

class Stop(event.Listener):
    def on_start(self, event): sys.exit("compiling")
    def on_end(self, event): pass

event.register("numba:compile", Stop())
precompile()
"""

CROSS_COMPILE = """
import numba
from llvmlite import binding
from kvbaton.kernels.attention import jobs
from kvbaton.kernels.cpu import compiled, frames

dispatcher = numba.njit({signatures}, error_model="numpy")({function})
# This processor's back end has already put its own operations into Numba's reference counting.
source = dispatcher.inspect_llvm(dispatcher.signatures[0]).replace("@llvm.x86.atomic", "@atomic")
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
for architecture, cpu in (("x86_64", "sapphirerapids"), ("aarch64", "neoverse-n1")):
    machine = binding.Target.from_triple(architecture + "-unknown-linux-gnu").create_target_machine(cpu)
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    print(machine.emit_assembly(module))
"""


def python(script, folder, **environment):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def second_process():
    precompile()
    done = python(WORKER, ROOT, OMP_NUM_THREADS="1")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def installed(tmp_path):
    """A copy of the package, with its filled cache."""
    cache = compiled.load().stats.cache_path
    package = Path(kvbaton.__file__).parent
    shutil.copytree(
        package / "kernels", tmp_path / "kvbaton" / "kernels", ignore=shutil.ignore_patterns("__pycache__")
    )
    shutil.copy(package / "__init__.py", tmp_path / "kvbaton")
    shutil.copytree(cache, tmp_path / "kvbaton" / "kernels" / "cpu" / "__pycache__", dirs_exist_ok=True)
    return tmp_path


def test_a_second_process_compiles_nothing(second_process):
    assert second_process["compilations"] == 0


def test_calls_allocate_nothing(second_process):
    assert second_process["allocations"] == 0
    assert second_process["control"] > 0


@pytest.mark.slow
def test_an_edit_to_a_file_that_numba_does_not_watch_discards_the_cache(installed):
    assert python(LOAD, installed, NUMBA_CACHE_DIR="").returncode == 0
    with (installed / "kvbaton" / "kernels" / "wire.py").open("a") as source:
        source.write("# edited\n")
    assert python(LOAD, installed, NUMBA_CACHE_DIR="").stderr.endswith("compiling\n")


def test_with_no_folder_for_a_cache_the_kernels_warn_and_compile(installed):
    blocked = installed / "kvbaton" / "kernels" / "cpu" / "__pycache__"
    shutil.rmtree(blocked)
    blocked.touch()  # unlike permissions, a file in the way stops root too
    done = python(LOAD, installed, NUMBA_CACHE_DIR="", HOME=str(blocked), XDG_CACHE_HOME=str(blocked))
    assert "set NUMBA_CACHE_DIR" in done.stderr
    assert done.stderr.endswith("compiling\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "signatures"),
    [("frames.transfer", "compiled.load().signatures"), ("jobs.run", "[(numba.int64,) * 3]")],
)
def test_the_vector_loops_compile_for_avx512_and_arm64(function, signatures):
    done = python(CROSS_COMPILE.format(function=function, signatures=signatures), ROOT)
    assert done.returncode == 0, done.stderr
    assert "%zmm" in done.stdout
    assert "v0.4s" in done.stdout


def test_python_runs_while_a_frame_is_half_packed():
    cache = Cache.holding(torch.ones(2, 1024, 2, 128))
    (first, middle, last), wire = frame(cache, [run(KEYS, 0, 4), run(VALUES, 0, 1024), run(KEYS, 0, 4)])
    kernels, seen = CpuKernels(cache.planes), wire.numpy()
    runs = [first, *[middle] * 2000, last]
    for _ in range(50):  # a busy machine may leave this thread unscheduled for a whole call
        wire.fill_(FILL)
        packer = threading.Thread(target=kernels.pack, args=(runs, cache.blocks, wire))
        packer.start()
        half_packed = False
        while packer.is_alive():
            half_packed |= seen[first.offset] != FILL and seen[last.offset] == FILL
        if half_packed:
            return
    pytest.fail("this thread never ran between a call's first run and its last")
