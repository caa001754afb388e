"""What an engine's output says: how far it has loaded, and why it died."""

import re
import signal
from collections.abc import Iterator, Sequence

FIRST_STAGE = "starting vLLM"

# In order. A marker that a later vLLM rewords costs only a line of progress.
_STAGES = {
    FIRST_STAGE: "",
    "reading the model's config": "non-default args",
    "starting ranks": "Initializing a V1 LLM engine",
    "fetching and loading weights": "Starting to load model",
    "preparing the cache": "Loading weights took",
    "starting the server": "Supported tasks",
}

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PROCESS = r"\(\S+ pid=\d+(?:, ip=\S+)?\) "  # Ray adds the address of a rank on another node
_LINE = re.compile(rf"(?:{_PROCESS})*(?:\[rank\d+\]: )?(?:(?P<level>[A-Z]+) [\d-]+ [\d:.]+ \[\S+\] ?)?")
_EXCEPTION = re.compile(r"(?:\w+\.)*(?P<type>\w*(?:Error|Exception))(?:: (?P<text>.*))?")
_USAGE = re.compile(r"\S.*?: error: (.*)")
_OURS = re.compile(r"KvbatonError: (.*)")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
# Each only reports that another of the engine's processes has failed.
_ECHOES = ("root cause", "EngineDeadError", "RuntimeError: cancelled", "KeyboardInterrupt")
# A rank's neighbours may say this before its parent has noticed that it is gone.
_PEER_LOST = re.compile(r"connection (reset|closed) by peer|broken pipe", re.IGNORECASE)


def next_stage(stage: str, line: str) -> str:
    stages = list(_STAGES)
    return next((later for later in stages[stages.index(stage) + 1 :] if _STAGES[later] in line), stage)


def root_cause(lines: Sequence[str], status: int) -> str:
    """Why an engine ended, from its last lines and its exit status as a shell gives it."""
    if status == 128 + signal.SIGKILL:
        return "it was killed by SIGKILL, which often means that the machine ran out of memory"
    entries = [_entry(line) for line in lines]
    # What is logged after a process has gone only follows from that.
    end, loss = next(_losses(entries), (len(entries), None))
    # vLLM also logs the tracebacks of faults that it survives, as warnings.
    texts = [text for level, text in entries[:end] if level not in ("DEBUG", "INFO", "WARNING")]
    causes = [
        *(match[1] for text in texts if (match := _OURS.search(text)) and not text.startswith(" ")),
        *(f"vLLM refused its flags: {match[1]}" for text in texts if (match := _USAGE.fullmatch(text))),
        *(text for text in _exceptions(texts) if not (loss and _PEER_LOST.search(text))),
    ]
    cause = next((cause for cause in causes if not any(echo in cause for echo in _ECHOES)), loss)
    if cause:
        return cause
    if 128 < status < 128 + signal.NSIG:
        return f"it was ended by a signal ({signal.strsignal(status - 128)})"
    return f"it exited with status {status} and logged no cause"


def _entry(line: str) -> tuple[str | None, str]:
    """A line's log level, if it has one, and its text less vLLM's prefixes."""
    line = _COLOUR.sub("", line).rstrip()
    prefix = _LINE.match(line)
    assert prefix  # every part of it is optional
    return prefix["level"], line[prefix.end() :]


def _losses(entries: Sequence[tuple[str | None, str]]) -> Iterator[tuple[int, str]]:
    """Where vLLM notes that one of its processes has gone, and what to say if that one logged no cause."""
    for index, (level, text) in enumerate(entries):
        if level == "ERROR" and "died unexpectedly" in text:
            yield index, text
        elif level == "WARNING" and "engine core exited unexpectedly" in text:
            yield index, "its engine core ended and logged no cause, as when it is killed for want of memory"


def _exceptions(texts: list[str]) -> Iterator[str]:
    """The exception that ends each traceback. In a chain, that is the one written for people to read."""
    texts = [text for text in texts if text]
    for text, following in zip(texts, [*texts[1:], ""], strict=False):
        match = _EXCEPTION.fullmatch(text)
        if not match or following.startswith(_CHAINED):
            continue
        if match["type"] == "ValidationError":  # pydantic counts the faults first, then lists them
            details = (later for later in texts[texts.index(text) :] if " [type=" in later)
            yield next(details, text).partition(" [type=")[0].strip().removeprefix("Value error, ")
        else:
            yield ": ".join(filter(None, match.group("type", "text")))
