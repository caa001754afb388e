"""`kvbaton bench`."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option
from typer.core import TyperCommand

from kvbaton.cli.commands.options import Json, Key
from kvbaton.errors import KvbatonError

_PROMPTS, _RATE, _INPUT_LEN, _OUTPUT_LEN = 100, 1.0, 1024, 128
_LIMITS_MS = {"ttft": 2000.0, "tpot": 100.0}
_LIMIT = re.compile(r"(ttft|itl|tpot|e2el):(.*)", re.IGNORECASE)
_SERVER = re.compile(r".*://.*|(localhost|\d+(\.\d+){3}|\[.*\])([:/].*)?", re.IGNORECASE)
_MOST_PROMPTS, _MOST_TOKENS = 10**6, 10**7


class BenchCommand(TyperCommand):
    """vLLM's users write `--goodput ttft:500 tpot:50`, and an option here takes only one word.

    The words that follow are limits too, unless they can only be servers, so a slip is never dialled.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        among_limits = False
        for word in args:
            if word.startswith("-"):
                among_limits = word.partition("=")[0] == "--goodput"
            elif among_limits and words[-1] != "--goodput" and not _SERVER.fullmatch(word):
                words.append("--goodput")
            words.append(word)
        return super().parse_args(ctx, words)


def _synthetic(metavar: str, text: str, default: float, **bounds: Any) -> Any:
    shown = f"{default:g}"
    return Option(metavar=metavar, help=text, show_default=shown, rich_help_panel="Synthetic load", **bounds)


def _replay(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="A trace")


def bench(
    urls: Annotated[
        list[str],
        Argument(metavar="URL...", help="OpenAI-compatible servers, which take turns.", show_default=False),
    ],
    request_rate: Annotated[
        float | None, _synthetic("RATE", "Requests a second. With inf, all come at once.", _RATE)
    ] = None,
    burstiness: Annotated[
        float | None, _synthetic("SHAPE", "1 is Poisson, less is burstier, and inf is even.", 1)
    ] = None,
    input_len: Annotated[
        int | None, _synthetic("TOKENS", "Of each prompt.", _INPUT_LEN, min=1, max=_MOST_TOKENS)
    ] = None,
    output_len: Annotated[
        int | None, _synthetic("TOKENS", "Of each answer.", _OUTPUT_LEN, min=1, max=_MOST_TOKENS)
    ] = None,
    prefix_len: Annotated[
        int | None, _synthetic("TOKENS", "How many of a prompt's tokens all share.", 0, min=0)
    ] = None,
    seed: Annotated[int | None, _synthetic("N", "Of the arrival times.", 0)] = None,
    trace: Annotated[Path | None, _replay("FILE", "Mooncake's JSON lines or Azure's CSV.")] = None,
    speed_up: Annotated[float | None, _replay("FACTOR", "Replay it so many times as fast.")] = None,
    shrink: Annotated[
        float | None,
        _replay("FACTOR", "Divide its prompts, prefixes and answers by this, for a small model."),
    ] = None,
    num_prompts: Annotated[
        int | None,
        Option(
            min=1,
            max=_MOST_PROMPTS,
            metavar="N",
            help="How many requests each server gets.",
            show_default=f"{_PROMPTS}, or all of a trace",
        ),
    ] = None,
    goodput: Annotated[
        list[str] | None,
        Option(
            metavar="NAME:MS",
            help="The limits that a good request keeps: ttft (first token), itl (longest gap), "
            "tpot (time per token) and e2el (whole request).",
            show_default=" ".join(f"{name}:{ms:g}" for name, ms in _LIMITS_MS.items()),
        ),
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="The model to ask for.", show_default="each server's first")
    ] = None,
    max_model_len: Annotated[
        int | None,
        Option(
            min=2,
            metavar="TOKENS",
            help="Longer requests are cut to this.",
            show_default="the least that a server reports",
        ),
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Ask as a chat even where there are completions.")] = False,
    timeout: Annotated[float, Option(metavar="SECONDS", help="A request that takes longer fails.")] = 600,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Also draw a .png, .svg or .pdf.")] = None,
    as_json: Json = False,
    api_key: Key = None,
) -> None:
    """Offer servers the same load, open-loop, and compare their latency and goodput.

    Example: kvbaton bench localhost:8000 localhost:8001 --request-rate 2 --goodput ttft:500 --plot both.png
    """
    # A limit that stands apart from --goodput is no host and port either.
    limits = _limits([*(goodput or []), *filter(_LIMIT.match, urls)])
    if not (urls := [url for url in urls if not _LIMIT.match(url)]):
        raise KvbatonError("no server is named: give a URL, such as http://127.0.0.1:8000")
    made_up = {"--request-rate": request_rate, "--burstiness": burstiness, "--input-len": input_len}
    made_up |= {"--output-len": output_len, "--prefix-len": prefix_len, "--seed": seed}
    replayed = {"--speed-up": speed_up, "--shrink": shrink}
    for flag, value in (made_up if trace else replayed).items():
        if value is not None:
            cure = "a trace has its own: use --speed-up or --shrink" if trace else "give one with --trace"
            raise KvbatonError(f"{flag} is for {'a synthetic load, and' if trace else 'a trace:'} {cure}")
    for flag, value in {"--request-rate": request_rate, "--burstiness": burstiness}.items():
        if value is not None and not (0.001 <= value <= 1e6 or value == math.inf):
            raise KvbatonError(f"{flag} is {value:g}: give a number from 0.001 to 1000000, or inf")
    for flag, value in {**replayed, "--timeout": timeout}.items():
        if value is not None and not 0.001 <= value <= 1e6:
            raise KvbatonError(f"{flag} is {value:g}: give a number from 0.001 to 1000000")
    if model and not model.isprintable():
        raise KvbatonError(f"--model is {model!r}: give a name in printable characters")
    if (prefix_len or 0) > (input_len or _INPUT_LEN):
        raise KvbatonError(f"--prefix-len {prefix_len} is part of each prompt: give as large an --input-len")

    from kvbaton.bench import workload
    from kvbaton.capacity.trace import read
    from kvbaton.cli.bench import Settings, compare
    from kvbaton.cli.report import complain

    if trace:
        load = workload.scaled(read(trace), most=num_prompts, speed_up=speed_up or 1, shrink=shrink or 1)
        if len(load.arrivals) < (num_prompts or 0):
            complain(
                "warning", f"--num-prompts is {num_prompts:,}, and the trace has only {len(load.arrivals):,}"
            )
    else:
        offsets = workload.poisson(num_prompts or _PROMPTS, request_rate or _RATE, seed or 0, burstiness or 1)
        load = workload.synthetic(
            offsets, input_len or _INPUT_LEN, output_len or _OUTPUT_LEN, prefix_len or 0
        )
    settings = Settings(limits, api_key, model, max_model_len, chat, timeout, plot, as_json)
    if code := compare(urls, load, settings):
        raise Exit(code)


def _limits(given: list[str]) -> dict[str, float]:
    limits: dict[str, float] = {}
    for word in " ".join(given).replace(",", " ").split():
        match = _LIMIT.fullmatch(word)
        number = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)(ms|s)?", match[2]) if match else None
        if not (match and number and float(number[1])):
            raise KvbatonError(
                f"--goodput has {word[:40]!r}: give ttft, itl, tpot or e2el, and milliseconds, "
                "as in ttft:500. A server goes before --goodput, or with http://"
            )
        if (name := match[1].lower()) in limits:
            raise KvbatonError(f"--goodput has {name} twice: keep one")
        limits[name] = float(number[1]) * (1000 if number[2] == "s" else 1)
    return limits or dict(_LIMITS_MS)
