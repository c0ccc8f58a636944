"""Draws the trade-off: what each split takes, and how latency grows with the load."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pdserve.loadgen import plot
from pdserve.loadgen.results import BenchReport
from pdserve.planner.profile import HardwareProfile
from pdserve.planner.report import describe
from pdserve.planner.search import SplitResult
from pdserve.system.terminal import printable


def draw(
    profile: HardwareProfile,
    splits: list[SplitResult],
    colocated: SplitResult | None,
    loads: list[BenchReport],
    path: Path,
) -> None:
    with plot.saved(Figure(figsize=(12, 7.5 if splits else 4), layout="constrained"), path) as figure:
        figure.suptitle(printable(f"Simulated: {profile}"))
        *above, below = figure.subfigures(2 if splits else 1, 1, squeeze=False)[:, 0]
        plot.against_load(below, loads)
        for axes in (part.subplots() for part in above):
            prefill_counts = [pool.workers for result in splits if (pool := result.split.prefill)]
            axes.plot(prefill_counts, [result.rate for result in splits], marker="o", label="disaggregated")
            if colocated is not None:
                axes.axhline(colocated.rate, color="C1", label=describe(profile, colocated.split))
            devices = profile.format_devices(max(result.split.devices for result in splits))
            axes.set(title=f"Requests a second at which 90% meet the limits, on {devices}", ylim=(0, None))
            axes.set_xlabel("Prefill workers. The other devices decode.")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid(alpha=0.25)
            axes.legend(frameon=False)
