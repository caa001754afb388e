"""Runs a command, and sees to it that neither the command nor its descendants outlive our caller.

The caller holds our standard input open and never writes to it. However the caller ends, SIGKILL included,
the kernel closes that pipe. This runs as a script, on the standard library alone, so that it starts at once.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time

# Time for vLLM to remove its shared memory and socket files.
GRACE_SECONDS = 8.0
_POLL_SECONDS = 0.1
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def run(argv: list[str]) -> int:
    """Returns the command's exit status as a shell would, once all of its descendants are gone."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans become our children, so we can wait for them
    signals: list[int] = []
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))

    child = subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        process_group=0,
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),  # in case we are the one killed
    )
    while child.poll() is None and not signals:
        if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            break
        _reap_orphans(child.pid)
    status = -signal.SIGTERM if child.returncode is None else child.returncode

    for number in (signal.SIGTERM, signal.SIGKILL):
        if _end_group(child.pid, number):
            break
    _end_strays()
    return 128 - status if status < 0 else status


def _reap_orphans(command: int) -> None:
    while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid != command:
        os.waitpid(ended.si_pid, 0)


def _end_group(group: int, number: signal.Signals) -> bool:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, number)
        os.killpg(group, signal.SIGCONT)  # a stopped process acts on nothing but SIGKILL
    deadline = time.monotonic() + GRACE_SECONDS
    while time.monotonic() < deadline:
        try:
            if os.waitpid(-group, os.WNOHANG)[0] == 0:
                time.sleep(_POLL_SECONDS)
        except ChildProcessError:
            return True
    return False


def _end_strays() -> None:
    """Those that left the group. They hold our output open, and our caller waits for its end."""
    deadline = time.monotonic() + GRACE_SECONDS
    # The list is absent from a kernel built without it.
    with contextlib.suppress(OSError):
        while time.monotonic() < deadline:
            with open(f"/proc/self/task/{os.getpid()}/children") as listed:
                strays = [int(pid) for pid in listed.read().split()]
            if not strays:
                return
            for pid in strays:  # its own children are ours next
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
            time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]))
