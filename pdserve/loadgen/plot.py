"""Draws latency and goodput against load, a line for each saved report."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from pdserve.errors import StartupError
from pdserve.loadgen.results import BenchReport
from pdserve.loadgen.tables import by_rate
from pdserve.system.terminal import printable

FORMATS = (".png", ".svg", ".pdf")
TITLES = {"ttft": "Time to the first token, ms", "tpot": "Time per further token, ms"}


def draw(reports: list[BenchReport], path: Path) -> None:
    with saved(Figure(figsize=(12, 4), layout="constrained"), path) as figure:
        against_load(figure, reports)


@contextmanager
def saved(figure: Figure, path: Path) -> Iterator[Figure]:
    """Saves a figure once it is drawn. Its labels are taken as plain text."""
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        yield figure
        try:
            figure.savefig(path, dpi=110)
        except OSError as error:
            raise StartupError(f"cannot write {path}: {error.strerror}") from error


def against_load(figure: Figure | SubFigure, reports: list[BenchReport]) -> None:
    """Draws three panels against the offered rate: the two latencies, and goodput."""
    *latencies, goodput = figure.subplots(1, 3, sharex=True)
    for axes, name in zip(latencies, TITLES, strict=True):
        _latency(axes, name, reports)
    lines = [_line(goodput, report, "goodput", color=f"C{index}") for index, report in enumerate(reports)]
    goodput.set(title="Goodput, requests a second", ylim=(0, None), xlim=(0, None))
    for axes in figure.axes:
        axes.set_xlabel("Requests offered a second")
        axes.grid(alpha=0.25)
    keys = [Line2D([], [], color="grey", linestyle=style) for style in ("-", "--", ":")]
    labels = [*(printable(report.label) for report in reports), "median", "90%", "limit"]
    figure.legend([*lines, *keys], labels, loc="outside lower center", ncols=min(len(labels), 5), frameon=False)


def _latency(axes: Axes, name: str, reports: list[BenchReport]) -> None:
    for index, report in enumerate(reports):
        _line(axes, report, f"median_{name}_ms", color=f"C{index}")
        _line(axes, report, f"p90_{name}_ms", color=f"C{index}", style="--")
    for limit in {report.limits.ttft_ms if name == "ttft" else report.limits.tpot_ms for report in reports}:
        if limit is not None:
            axes.axhline(limit, color="grey", linestyle=":")
    axes.set_title(TITLES[name])
    if any(f"median_{name}_ms" in run.summary for report in reports for run in report.runs):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.yaxis.set_minor_formatter(NullFormatter())


def _line(axes: Axes, report: BenchReport, figure: str, color: str, style: str = "-") -> Line2D:
    """A run whose requests were all due at once stands at the rate at which they were answered."""
    points = [
        (run.request_rate or run.summary["request_throughput"], run.summary.get(figure, math.nan))
        for run in by_rate(report)
    ]
    return axes.plot(*zip(*points, strict=True), color=color, linestyle=style, marker="o" if style == "-" else "x")[0]
