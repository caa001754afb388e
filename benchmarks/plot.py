"""Draws the curves of `goodput`: python -m benchmarks.plot build/benchmarks/goodput.json docs/goodput.svg"""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.goodput import SHARE


def draw(results: Path, picture: Path) -> None:
    curves = json.loads(results.read_text())
    limits = curves.pop("limits")
    first = f"First token within {limits['first token']:.1f} s"
    titles = {
        "both limits": f"{first}, no gap over {limits['gap']:.2f} s",
        "first token alone": f"{first}, any gap",
    }
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, (key, title) in zip(panels, titles.items(), strict=True):
        for (name, curve), marker in zip(curves.items(), "os^", strict=False):
            panel.plot([at["rate"] for at in curve], [at[key] for at in curve], marker=marker, label=name)
        panel.axhline(SHARE, color="grey", linestyle=":")
        panel.set_title(title, fontsize="medium")
        panel.set(xlabel="Requests offered per second", ylim=(-0.03, 1.03))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Requests within the limits")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvbaton"}):
        figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
