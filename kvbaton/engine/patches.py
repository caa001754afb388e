"""Every patch that kvbaton makes to vLLM, each with its reason."""

import functools
import os
from typing import Any

from kvbaton.spec.group import CPU_RAY_VARIABLE


def apply() -> None:
    """vLLM calls this in each process, also of servers that are not ours, so the launch must ask for it."""
    if os.environ.get("KVBATON_SHARED_CORES") == "1":
        _stop_spinning()
    if os.environ.get(CPU_RAY_VARIABLE) == "1":
        # On Ray, vLLM takes the ranks of different nodes for neighbours that can share memory.
        _reduce_over_gloo()


def _stop_spinning() -> None:
    """vLLM assumes a core per process. With fewer, a rank that spins starves the rank that it waits for."""
    from vllm.distributed.device_communicators.shm_broadcast import SpinCondition

    # The shared-memory all-reduce spins and gloo sleeps: five times the token rate at TP 3 on 2 cores.
    _reduce_over_gloo()
    # Queue readers spin for a second after each message.
    SpinCondition.__init__ = functools.partialmethod(SpinCondition.__init__, busy_loop_s=0.0)


def _reduce_over_gloo() -> None:
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda self: False


def survive_seeded_chunks() -> None:
    """Without this, one seeded request whose prompt is chunked kills a CPU engine.

    vLLM samples after every chunk, throws the token away and rewinds the request's generator, which a CPU
    generator cannot do. Hiding the generator from those steps leaves it in the same state.
    """
    from kvbaton.engine.versions import cpu_runner  # not at the top: other people's servers import this file

    if (runner_class := cpu_runner()) is None:
        return
    sample = runner_class.sample_tokens

    def sample_tokens(runner: Any, *args: Any, **kwargs: Any) -> Any:
        generators, discarded = runner.input_batch.generators, runner.discard_request_mask.np
        hidden = {row: generators.pop(row) for row in list(generators) if discarded[row]}
        try:
            return sample(runner, *args, **kwargs)
        finally:
            generators.update(hidden)

    runner_class.sample_tokens = sample_tokens
