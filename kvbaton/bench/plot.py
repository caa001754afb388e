"""Runs side by side, as one picture. Only this module needs matplotlib."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from kvbaton.bench.outcome import Outcome
from kvbaton.bench.summary import MEASURES, is_good

_TITLES = {
    "ttft": "First token (ttft)",
    "itl": "Longest gap between tokens (itl)",
    "tpot": "Time per token (tpot)",
    "e2el": "Whole request (e2el)",
}
_FATES = {
    "good": "#4d9221",
    "too slow": "#e6c229",
    "refused": "#e08214",
    "failed": "#b2182b",
    "unfinished": "#bababa",
}
_LINES = ("-", "--", "-.", ":")
Runs = Sequence[tuple[str, Sequence[Outcome]]]


def draw(path: Path, title: str, runs: Runs, limits_ms: Mapping[str, float]) -> None:
    # A name is never a formula, and text in an SVG stays text.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none", "font.size": 9}):
        figure = Figure(figsize=(12, 7.5), layout="constrained")
        figure.suptitle(title)
        panels = figure.subplot_mosaic([["fates", "ttft", "itl"], ["time", "tpot", "e2el"]])
        _fates(panels["fates"], runs, limits_ms)
        _over_time(panels["time"], runs)
        for name in _TITLES:
            _distribution(panels[name], name, runs, limits_ms.get(name))
        for panel in panels.values():
            panel.spines[["top", "right"]].set_visible(False)
        lines, names = panels["ttft"].lines[: len(runs)], [name for name, _ in runs]
        figure.legend(lines, names, loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(path, dpi=120)


def _fates(panel: Axes, runs: Runs, limits_ms: Mapping[str, float]) -> None:
    def fate(one: Outcome) -> str:
        return "good" if is_good(one, limits_ms) else "too slow" if one.state == "completed" else one.state

    for row, (name, outcomes) in enumerate(runs):
        fates, left = [fate(one) for one in outcomes], 0.0
        for kind, colour in _FATES.items():
            share = fates.count(kind) / len(fates)
            panel.barh(row, share, 0.45, left, color=colour, label=None if row else kind)
            left += share
        good = fates.count("good") * 1000 // len(fates) / 10  # 100% only if all
        panel.text(0.01, row - 0.27, f"{name}: {good:.1f}% good", clip_on=True)
    panel.set(title="What became of the requests", xlim=(0, 1), ylim=(len(runs) - 0.5, -0.6), yticks=[])
    panel.xaxis.set_major_formatter(PercentFormatter(1))
    panel.legend(
        loc="upper center",
        bbox_to_anchor=(0.5, -0.07),
        ncols=len(_FATES),
        frameon=False,
        columnspacing=0.8,
        handlelength=0.8,
    )


def _over_time(panel: Axes, runs: Runs) -> None:
    """A queue that grows shows here, and in no percentile."""
    for number, (_, outcomes) in enumerate(runs):
        done = [one for one in outcomes if one.state == "completed"]
        due, firsts = [one.due - outcomes[0].due for one in done], [one.first * 1e3 for one in done]
        panel.plot(due, firsts, ".", markersize=4, alpha=0.6, color=f"C{number}", rasterized=True)
    panel.set(title="First token through the run", xlabel="Seconds at which it was due", ylabel="ms")
    panel.set_ylim(bottom=0)


def _distribution(panel: Axes, name: str, runs: Runs, limit_ms: float | None) -> None:
    """Of all that were sent, so a curve stops short of 100% by those that did not complete."""
    for number, (_, outcomes) in enumerate(runs):
        spans = sorted(MEASURES[name](one) * 1e3 for one in outcomes if one.state == "completed")
        spans = spans[:1] + spans
        shares = [count / len(outcomes) for count in range(len(spans))]
        panel.step(spans, shares, where="post", color=f"C{number}", linestyle=_LINES[number % len(_LINES)])
    label, right = "ms", panel.get_xlim()[1]
    if limit_ms is not None:
        label = f"ms; the limit is {limit_ms:g}"
        if limit_ms < 2 * right:  # one that is further off would squeeze the curves into a line
            panel.axvline(limit_ms, color="grey", linestyle=":")
    panel.set(title=_TITLES[name], xlabel=label, ylabel="Requests within it", ylim=(0, 1.02))
    panel.set_xlim(left=0)
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    panel.grid(alpha=0.25)
