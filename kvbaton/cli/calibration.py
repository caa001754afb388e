"""Running `kvbaton.calibration` in a child process, which shares this one's terminal."""

import contextlib
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import TypeVar

import msgspec

from kvbaton.cli import logs
from kvbaton.cli.engine import environment
from kvbaton.errors import KvbatonError
from kvbaton.protocol.calibration import Found, Refusal, Report, Task

Answer = TypeVar("Answer", Found, Report)


def perform(task: Task, kind: type[Answer], env: Mapping[str, str]) -> Answer:
    if modules := [name for name in ("torch", "transformers") if find_spec(name) is None]:
        raise KvbatonError(
            f"scales need {' and '.join(modules)}: install kvbaton with its [cpu] extra, "
            "or run `make setup` in a checkout"
        )
    try:
        line = msgspec.json.encode(task) + b"\n"
    except UnicodeEncodeError as error:
        raise KvbatonError(f"{error.object!r:.200} is not valid Unicode: choose another name") from None
    quiet = {"TRANSFORMERS_VERBOSITY": "error"}
    if not sys.stderr.isatty():
        quiet["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "kvbaton.calibration"],
        env=environment({**quiet, **env}),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE if logs.is_json() else None,
    ) as child:
        assert child.stdin
        assert child.stdout
        relay = threading.Thread(target=_relay, args=[child.stderr or ()], daemon=True)
        relay.start()
        with contextlib.suppress(BrokenPipeError):
            child.stdin.write(line)
            child.stdin.flush()
        output = child.stdout.read()
        relay.join()
    if not output:
        hint = "it may have run out of memory" if child.returncode == -9 else "see its output above"
        raise KvbatonError(f"calibration's process ended with status {child.returncode}: {hint}")
    answer = msgspec.json.decode(output, type=Found | Report | Refusal)
    if isinstance(answer, Refusal):
        raise KvbatonError(answer.message)
    assert isinstance(answer, kind)
    return answer


def _relay(lines: Iterable[bytes]) -> None:
    """Through this process's standard error, which turns them into JSON."""
    for line in lines:
        sys.stderr.write(line.decode(errors="replace"))
