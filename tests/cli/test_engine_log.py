"""The logs here are shortened from real ones."""

import pytest

from kvbaton.cli.engine_log import root_cause

CORE = "(EngineCore pid=13096) ERROR 12-25 15:23:29 [core.py:1510] "
ECHO = "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"

LOGS = {
    "ours, before any other": (
        f"""{CORE}OSError: no such device
{CORE}    raise KvbatonError("transport is rdma")
{CORE}kvbaton.errors.KvbatonError: transport is rdma, but Mooncake found no RDMA device
{ECHO}""",
        "transport is rdma, but Mooncake found no RDMA device",
    ),
    "the first, and not what followed from it": (
        f"""(APIServer pid=1) WARNING 12-25 15:22:13 [registry.py:9] ImportError: an optional thing
{CORE}    raise ValueError(
\x1b[0;36m{CORE}\x1b[0mValueError: To serve at least one request, more KV cache is needed
BrokenPipeError: [Errno 32] Broken pipe
{ECHO}""",
        "ValueError: To serve at least one request, more KV cache is needed",
    ),
    "the end of a chain": (
        """KeyError: 'newnet'

During handling of the above exception, another exception occurred:

ValueError: Transformers does not recognize this architecture""",
        "ValueError: Transformers does not recognize this architecture",
    ),
    "pydantic's fault, and not its count": (
        """pydantic_core._pydantic_core.ValidationError: 1 validation error for ModelConfig
  Value error, max_model_len (100000) is too great. [type=value_error, input_value=ArgsKwargs(())]
    For further information visit https://errors.pydantic.dev/2.14/v/value_error""",
        "max_model_len (100000) is too great.",
    ),
    "a bad flag": (
        "usage: entry.py [-h] [--headless]\nentry.py: error: unrecognized arguments: --max-modle-len",
        "vLLM refused its flags: unrecognized arguments: --max-modle-len",
    ),
    "a rank that vanished": (
        f"{CORE}Worker proc VllmWorker-1 died unexpectedly.\n{CORE}RuntimeError: cancelled",
        "Worker proc VllmWorker-1 died unexpectedly.",
    ),
    "a rank that vanished, and not what its neighbours made of that": (
        f"""{CORE}RuntimeError: [pair.cc:547] Connection closed by peer [127.0.0.1]:1
{CORE}Worker proc VllmWorker-1 died unexpectedly.
{CORE}AssertionError""",
        "Worker proc VllmWorker-1 died unexpectedly.",
    ),
    "a rank's own last words": (
        f"{CORE}MemoryError\n{CORE}Worker proc VllmWorker-1 died unexpectedly.",
        "MemoryError",
    ),
    "a core that vanished": (
        "(APIServer pid=1) WARNING 12-25 15:22:13 [core_client.py:817] [shutdown] MPClient: engine core "
        "exited unexpectedly; starting cleanup\nvllm.v1.engine.exceptions.EngineDeadError: See above.",
        "its engine core ended and logged no cause, as when it is killed for want of memory",
    ),
    "a rank on another Ray node": (
        f"{CORE[:23]}\x1b[36m(RayWorkerProc pid=262, ip=192.0.2.2)\x1b[0m OSError: no space left\n{ECHO}",
        "OSError: no space left",
    ),
    "nothing but an echo": (ECHO, "it exited with status 1 and logged no cause"),
}


@pytest.mark.parametrize("case", LOGS)
def test_the_root_cause_is_picked_from_the_log(case):
    log, cause = LOGS[case]
    assert root_cause(log.splitlines(), 1) == cause


@pytest.mark.parametrize(("status", "cause"), [(137, "ran out of memory"), (132, "Illegal instruction")])
def test_a_silent_death_is_explained_by_its_signal(status, cause):
    assert cause in root_cause([], status)
