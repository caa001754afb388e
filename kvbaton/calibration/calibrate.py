"""A whole calibration: draw the text, run the model, make the scales and judge them."""

import contextlib
import hashlib
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from kvbaton.calibration import checkpoint, measure, scales, store, windows
from kvbaton.calibration.scales import Geometry, Layer
from kvbaton.errors import KvbatonError
from kvbaton.protocol.calibration import DEFAULT_TOKENS, Report, Sample

_LINE_SECONDS = 10.0


def calibrate(name: str, folder: Path, samples: Sequence[Sample], tokens: int, output: Path) -> Report:
    from kvbaton.calibration.model import Model  # `transformers` takes seconds to import

    model = Model(name, folder)
    measured, held_out = windows.draw(samples, model.tokenizer, tokens, model.context, rotary=model.rotary)
    model.load()
    peaks = measure.peaks(map(model.planes, _shown("Measuring", measured)))
    found = {key: measure.scale_for(key[1], peak) for key, peak in peaks.items()}
    costs = measure.costs(map(model.planes, _shown("Judging", held_out)), found)
    layers = {
        number: Layer(model.modules[number], {plane: found[number, plane] for plane in model.geometry.shapes})
        for number in range(model.geometry.layers)
    }
    scales.save(output, layers, model.geometry, name, folder)
    return Report(_tokens(measured), _tokens(held_out), costs)


def recall(name: str, folder: Path) -> Path:
    """Scales from the built-in text, measured once for these files on this machine."""
    config = folder / "config.json"
    recipe = [scales.VERSION, measure.HEADROOM, hashlib.sha256(windows.BUILT_IN.read_bytes()).hexdigest()]
    with store.entry("scales", [recipe, store.stamps([config, *checkpoint.shards(folder)])]) as entry:
        path = entry.with_suffix(".safetensors")
        with contextlib.suppress(KvbatonError):  # one that is absent or damaged is made anew
            scales.load(path, Geometry.of(checkpoint.read_json(config)), weights=folder)
            return path
        print(f"Calibrating C8 scales for {name}, once on this machine", file=sys.stderr, flush=True)
        costs = calibrate(name, folder, windows.built_in(), DEFAULT_TOKENS, path).costs
        clipped, error = max(cost.clipped for cost in costs), max(cost.error for cost in costs)
        print(
            f"On held-out text, at most {clipped:.3%} of a layer's values clip, and its error is at most "
            f"{error:.1%}. Kept as {path}",
            file=sys.stderr,
        )
    return path


def _tokens(drawn: Sequence[windows.Window]) -> int:
    return sum(len(window.tokens) for window in drawn)


def _shown(action: str, drawn: Sequence[windows.Window]) -> Iterator[windows.Window]:
    """A bar on a terminal, and elsewhere a line now and then."""
    console = Console(stderr=True)
    live = console.is_terminal and not console.is_dumb_terminal
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("tokens"))
    total, done, told = _tokens(drawn), 0, time.monotonic()
    with Progress(*columns, console=console, disable=not live) as progress:
        bar = progress.add_task(f"{action:<9}", total=total)
        for window in drawn:
            yield window
            done += len(window.tokens)
            progress.update(bar, completed=done)
            if not live and (done == total or time.monotonic() - told > _LINE_SECONDS):
                print(f"{action}: {done:,} of {total:,} tokens", file=sys.stderr, flush=True)
                told = time.monotonic()
