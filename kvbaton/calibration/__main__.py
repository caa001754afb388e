"""One task of `protocol/calibration.py`, in a process of its own."""

import os
import signal
import sys
import threading
from pathlib import Path

import msgspec

from kvbaton.errors import KvbatonError
from kvbaton.protocol.calibration import Calibrate, Check, Found, Recall, Refusal, Report, Task


def perform(task: Task) -> Report | Found:
    from kvbaton.calibration import calibrate, overlay, scales, store, windows

    name = task.source.model
    match task:
        case Calibrate():
            samples = windows.built_in() if task.samples is None else task.samples
            folder = store.model_folder(task.source)
            return calibrate.calibrate(name, folder, samples, task.tokens, Path(task.output))
        case Recall():
            return Found(str(calibrate.recall(name, store.model_folder(task.source))))
        case Check():
            geometry = scales.Geometry.of(task.config)
            if task.scales:  # what needs no weights is refused before they are fetched
                scales.load(task.scales, geometry)
            folder = store.model_folder(task.source)
            every_layer = bool(task.scales)  # a checkpoint may leave some in floats
            layers = scales.load(task.scales or folder, geometry, weights=folder, every_layer=every_layer)
            if task.scales and task.ascend:
                folder = overlay.with_scales(folder, layers, geometry)
            return Found(str(folder))


def _follow_the_command() -> None:
    os.read(0, 1)
    if os.isatty(2):
        os.write(2, b"\x1b[?25h\n")  # a progress bar has hidden the cursor
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command gets it too, and closes our input
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries print there
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        return
    threading.Thread(target=_follow_the_command, daemon=True).start()
    answer: Report | Found | Refusal
    try:
        answer = perform(msgspec.json.decode(line, type=Task))
    except KvbatonError as error:
        answer = Refusal(str(error))
    with answers:
        answers.write(msgspec.json.encode(answer))


if __name__ == "__main__":
    main()
