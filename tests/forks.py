"""vLLM servers forked from a process that has imported vLLM, since imports are most of a tiny engine's start.

Each still parses its flags, loads its model and opens its sockets. Its core is forked too, as it is on a GPU.
"""

import importlib
import multiprocessing
import multiprocessing.forkserver
import os
import sys
from unittest import mock

_CONTEXT = multiprocessing.get_context("forkserver")
# None of ours: they import numba, on which a starting rank's search of all modules for Triton kernels fails.
_IMPORTED = [
    "vllm.entrypoints.launchers.api_server.entry",
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.core",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.llama",
]


def import_vllm(env):
    """Returns at once. `env` is an engine's, since some variables are read on import."""
    _CONTEXT.set_forkserver_preload(_IMPORTED)
    with mock.patch.dict(os.environ, env):
        multiprocessing.forkserver.ensure_running()


class Fork:
    """Like a `Popen` of `python -m ...` in a new process group. The process first calls `prepare`."""

    def __init__(self, argv, env, log, prepare=None):
        self._process = _CONTEXT.Process(target=_run, args=(argv, env, log, prepare))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.poll() is not None, f"process {self.pid} still runs after {timeout} s"


def _in_a_fork(inspect):
    """vLLM inspects a model's class in a new Python the first time, which imports everything again."""
    fork = multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe()
    child = fork.Process(target=lambda: theirs.send(inspect()))
    child.start()
    theirs.close()
    found = ours.recv()
    child.join()
    return found


def _run(argv, env, log, prepare):
    os.setpgid(0, 0)
    with log.open("ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(env)
    fork = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda method=None: fork
    importlib.import_module("vllm.model_executor.models.registry")._run_in_subprocess = _in_a_fork
    if prepare:
        prepare()
    _python, _m, *sys.argv = argv
    importlib.import_module(sys.argv[0]).main()
