"""A bar chart of Treadle's speed-up over the best baseline, with one bar per row."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FormatStrFormatter

from bench.report import describe_machine
from bench.results import Results, Timing

COLOURS = {True: "#2b7bba", False: "#e08214", None: "#9a9a9a"}
LEGEND = {True: "target met", False: "target not met", None: "no target"}
INCHES_PER_ROW = 0.2
INCHES_PER_CHARACTER = 0.06


def draw_suite(axes: Axes, name: str, timings: list[Timing]) -> None:
    ratios = [timing.ratio for timing in timings]
    positions = range(len(timings))
    colours = [COLOURS[timing.met] for timing in timings]
    bars = axes.barh(positions, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=3)
    axes.set_yticks(positions, [timing.name for timing in timings])
    axes.set_ylim(len(timings) - 0.4, -0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_title(name, loc="left", fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)


# A fixed hash salt and no date make the SVG file reproducible.
@matplotlib.rc_context({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "treadle"})
def draw_chart(runs: list[Results], path: Path) -> None:
    suites = [
        (f"{suite.name}, on {results.machine.cpu_path}", compared)
        for results in runs
        for suite in results.suites
        if (compared := [row for row in suite.timings if row.ratio])
    ]
    if not suites:
        raise SystemExit("Cannot draw the chart: no row was timed against a baseline.")
    rows = [row for _, timings in suites for row in timings]
    heights = [len(timings) for _, timings in suites]
    width = 6 + INCHES_PER_CHARACTER * max(len(row.name) for row in rows)
    figure = Figure((width, INCHES_PER_ROW * len(rows) + 0.35 * len(suites) + 1), layout="constrained")
    subplots = figure.subplots(len(suites), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, timings) in zip(subplots, suites, strict=True):
        draw_suite(axes, name, timings)

    ratios = [1, *(row.ratio for row in rows)]
    subplots[-1].set_xscale("log", base=2)
    subplots[-1].set_xlim(min(ratios) / 1.5, max(ratios) * 1.5)
    subplots[-1].xaxis.set_major_formatter(FormatStrFormatter("%gx"))
    subplots[-1].set_xlabel("speed-up over the best baseline")
    figure.suptitle("\n".join(dict.fromkeys(describe_machine(results.machine) for results in runs)))
    handles = [Patch(color=COLOURS[met], label=label) for met, label in LEGEND.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    figure.savefig(path, metadata={"Date": None})
