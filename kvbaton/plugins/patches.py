"""Every patch that kvbaton makes to vLLM, each with its reason.

vLLM loads this in each of its processes, also in servers that have nothing to do with kvbaton, so nothing
happens unless the launch asks for it.
"""

import functools
import os


def apply() -> None:
    if os.environ.get("KVBATON_SHARED_CORES") == "1":
        _stop_spinning()


def _stop_spinning() -> None:
    """vLLM assumes a core per process. With fewer, a rank that spins starves the rank that it waits for."""
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.distributed.device_communicators.shm_broadcast import SpinCondition

    # The shared-memory all-reduce spins and gloo sleeps: five times the token rate at TP 3 on 2 cores.
    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda self: False
    # Queue readers spin for a second after each message.
    SpinCondition.__init__ = functools.partialmethod(SpinCondition.__init__, busy_loop_s=0.0)
