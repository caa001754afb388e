"""`kvbaton calibrate`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvbaton.cli.cache import check_measurable
from kvbaton.cli.calibration import perform
from kvbaton.cli.commands.options import Json
from kvbaton.cli.description import described
from kvbaton.cli.report import complain, say, say_json
from kvbaton.cli.samples import read_samples
from kvbaton.errors import KvbatonError
from kvbaton.protocol.calibration import DEFAULT_TOKENS, FEWEST_TOKENS, MOST_TOKENS, Calibrate, Report, Source

_MUCH_CLIPPING = 0.001
_LARGEST_SCALE_FILE = 32 * 2**20


def calibrate(
    model: Annotated[str, Argument(metavar="MODEL", help="A Hugging Face model id or a folder.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The scale file to write.")] = Path(
        "kv-scales.safetensors"
    ),
    text: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="Plain text, or .jsonl with text, prompt or messages on each line. May be repeated.",
            show_default="a built-in sample",
        ),
    ] = None,
    tokens: Annotated[
        int,
        Option(min=FEWEST_TOKENS, max=MOST_TOKENS, metavar="N", help="How much of the text to draw at most."),
    ] = DEFAULT_TOKENS,
    revision: Annotated[str | None, Option(metavar="NAME", help="Of a model on the hub.")] = None,
    as_json: Json = False,
) -> None:
    """Measure static scales for a C8 decode cache. The model must have float weights that fit in memory.

    Example: kvbaton calibrate HuggingFaceTB/SmolLM2-135M-Instruct --text requests.jsonl
    """
    described(None, [model], {})
    samples = read_samples(text) if text else None
    _check_output(output)
    from kvbaton.cli.model import read_checkpoint

    check_measurable(
        model, read_checkpoint(model, [f"--revision={revision}"] if revision else [], ask_hub=True)
    )
    report = perform(Calibrate(Source(model, revision), samples, tokens, str(output)), Report, {})
    worst = max(report.costs, key=lambda cost: cost.clipped)
    if worst.clipped > _MUCH_CLIPPING:
        clipped = f"{worst.clipped:.1%} of layer {worst.layer}'s {worst.plane} clips"
        complain("warning", f"{clipped}: give more text, or raise --tokens")
    if as_json:
        tokens_used = {"measured_tokens": report.measured, "held_out_tokens": report.held_out}
        say_json({"output": str(output), **tokens_used, "planes": report.costs})
        return
    say(_table(report))
    say(f"Wrote {output}. Use it with:")
    flags = ["--decode-kv-cache", "c8", "--decode-kv-scales", str(output)]
    say(
        shlex.join(["kvbaton", "serve", model, *flags, *(["--", "--revision", revision] if revision else [])])
    )


def _check_output(output: Path) -> None:
    """Before minutes are spent. A slip of the hand must not replace a model's weights or the text."""
    if os.path.isdir(output):
        raise KvbatonError(
            f"{output} is a folder: give --output a file, such as {output}/kv-scales.safetensors"
        )
    if not os.path.isdir(output.parent) or not os.access(output.parent, os.W_OK):
        raise KvbatonError(f"{output.parent} is no folder that can be written in: give another --output")
    if os.path.exists(output.parent / "config.json") and any(output.parent.glob("*model*.safetensors")):
        raise KvbatonError(
            f"{output} would lie among a model's weights, where vLLM would load it as one: "
            "give an --output in another folder"
        )
    if os.path.exists(output) and not (output.is_file() and _holds_scales(output)):
        raise KvbatonError(f"{output} exists and is no scale file: remove it, or give another --output")


def _holds_scales(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(_LARGEST_SCALE_FILE)
    except OSError:
        return False
    return not start or b'"kvbaton.scales.version"' in start


def _table(report: Report) -> str:
    planes = dict.fromkeys(cost.plane for cost in report.costs)
    rows: dict[object, list[str]] = {
        "layer": [f"{plane} {figure}" for plane in planes for figure in ("clipped", "error")]
    }
    for cost in report.costs:
        rows.setdefault(cost.layer, []).extend([f"{cost.clipped:.4%}", f"{cost.error:.2%}"])
    width = max(map(len, rows["layer"])) + 2
    lines = [f"{name!s:>5}" + "".join(cell.rjust(width) for cell in cells) for name, cells in rows.items()]
    return "\n".join(
        [f"Measured on {report.measured:,} tokens. On {report.held_out:,} others, held out:", *lines]
    )
