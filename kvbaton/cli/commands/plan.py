"""`kvbaton plan`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from kvbaton.cli.commands.options import Json, Key
from kvbaton.cli.description import described, read
from kvbaton.errors import KvbatonError
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.autoscaling import seconds_of

_MOST_TOKENS = 10**7
_SHARE = "95%"
_FROM_FILE = "that of -f's autoscaling"


def _in(panel: str, metavar: str, text: str, **more: Any) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel=panel, **more)


def plan(
    model: Annotated[
        str | None,
        Argument(metavar="MODEL", help="The model of a new manifest.", show_default="the one measured"),
    ] = None,
    file: Annotated[
        Path | None, Option("--file", "-f", help="Your own ModelDeployment, whose other fields are kept.")
    ] = None,
    measure: Annotated[
        str | None, _in("Speeds", "URL", "Time the idle deployment behind this router.")
    ] = None,
    save: Annotated[Path | None, _in("Speeds", "FILE", "Keep what --measure finds.")] = None,
    speeds: Annotated[Path | None, _in("Speeds", "FILE", "Use what was kept.")] = None,
    trace: Annotated[Path | None, _in("Load", "FILE", "Mooncake's JSON lines or Azure's CSV.")] = None,
    speed_up: Annotated[
        float | None, _in("Load", "FACTOR", "Plan for the trace so many times as fast.")
    ] = None,
    request_rate: Annotated[
        float | None, _in("Load", "RATE", "Or requests a second, at random times.")
    ] = None,
    input_len: Annotated[
        int | None, _in("Load", "TOKENS", "Of each prompt.", min=1, max=_MOST_TOKENS)
    ] = None,
    output_len: Annotated[
        int | None, _in("Load", "TOKENS", "Of each answer.", min=1, max=_MOST_TOKENS)
    ] = None,
    first_token: Annotated[
        str | None, _in("Limits", "TIME", "The wait for an answer, such as 2s.", show_default=_FROM_FILE)
    ] = None,
    token_gap: Annotated[
        str | None,
        _in("Limits", "TIME", "An answer's mean time for each token, such as 50ms.", show_default=_FROM_FILE),
    ] = None,
    share: Annotated[str, _in("Limits", "PERCENT", "Of the requests, which must meet both.")] = _SHARE,
    split: Annotated[
        Literal["always", "never"] | None, Option(help="Plan only this way.", show_default="the cheaper")
    ] = None,
    as_json: Json = False,
    api_key: Key = None,
) -> None:
    """Find the cheapest prefill and decode counts for a load, and print them as a manifest.

    With no load, it only gives the speeds. The explanation goes to standard error.

    Example: kvbaton plan --measure localhost:8000 --save speeds.json

    Example: kvbaton plan --speeds speeds.json --trace day.csv --first-token 2s --token-gap 50ms -f chat.yaml
    """
    rate = {"--request-rate": request_rate, "--input-len": input_len, "--output-len": output_len}
    given = [flag for flag, value in rate.items() if value is not None]
    if (measure is None) == (speeds is None):
        raise KvbatonError("give either --measure with a router's URL, or --speeds with a file that it saved")
    if save and measure is None:
        raise KvbatonError("--save goes with --measure: with --speeds, the file exists already")
    if trace and given:
        raise KvbatonError(f"{given[0]} is for a rate, and a trace has its own: use --speed-up")
    if given and (missing := [flag for flag in rate if flag not in given]):
        raise KvbatonError(f"{given[0]} needs {' and '.join(missing)} as well")
    if speed_up is not None and not trace:
        raise KvbatonError("--speed-up is for a trace: give one with --trace")
    for flag, value in {"--request-rate": request_rate, "--speed-up": speed_up}.items():
        if value is not None and not 0.001 <= value <= 1e6:
            raise KvbatonError(f"{flag} is {value:g}: give a number from 0.001 to 1000000")
    if not (trace or given) and (model or file or first_token or token_gap or split or share != _SHARE):
        raise KvbatonError("no load is given: give --trace, or --request-rate, --input-len and --output-len")
    if file and model:
        raise KvbatonError(f"-f names the model: set spec.model in {file}, or drop -f")
    if model:
        described(None, [model], {})

    from kvbaton.bench import workload
    from kvbaton.capacity import speeds as stored
    from kvbaton.capacity import trace as traces
    from kvbaton.capacity.sizing import Targets
    from kvbaton.cli import plan, resizing

    # All that can be wrong with the flags and files shows before minutes of measuring.
    if save:
        stored.check_writable(save)
    manifest, spec = read(file, resizing.checked) if file else (b"", None)
    load: traces.Trace | plan.Rate | None = None
    if trace:
        load = workload.scaled(traces.read(trace), speed_up=speed_up or 1)
    elif request_rate and input_len and output_len:
        load = plan.Rate(request_rate, input_len, output_len)
    if load:
        stated = spec.autoscaling if spec else None
        targets = Targets(
            _seconds("--first-token", first_token or (stated.first_token if stated else ""), "2s"),
            _seconds("--token-gap", token_gap or (stated.token_gap if stated else ""), "50ms"),
            _share(share),
        )
    if isinstance(load, plan.Rate):
        plan.sample_size(load, targets)

    def check(role: Role, sizes: Sequence[int]) -> None:
        if file and spec:
            plan.check_sizes(spec, file, split, role, sizes)

    found = stored.read(speeds) if speeds else plan.measured(measure or "", api_key, check)
    if save:
        stored.write(save, found)
    if not load:
        plan.show_speeds(found, as_json)
        return
    for role, each in found.roles.items():
        check(role, each.sizes)
    plan.plan(load, targets, found, manifest or model or found.model, split, as_json)


def _seconds(flag: str, text: str, example: str) -> float:
    if not text:
        raise KvbatonError(f"no limit is given: add {flag}, as in {flag} {example}")
    duration = re.sub(r"^\.", "0.", "".join(text.lower().split()))
    if not (re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?(ms|s|m)", duration) and seconds_of(duration)):
        raise KvbatonError(f"{flag} is {text[:40]!r}: give a time above 0 with its unit, such as {example}")
    return seconds_of(duration)


def _share(text: str) -> float:
    """95%, 95 and 0.95 are the same."""
    if match := re.fullmatch(r"\s*([0-9]*\.?[0-9]+)\s*(%?)\s*", text):
        share = float(match[1]) / (100 if match[2] or float(match[1]) > 1 else 1)
        if 0.5 <= share <= 1:
            return share
    raise KvbatonError(f"--share is {text[:40]!r}: give from 50% to 100%")
