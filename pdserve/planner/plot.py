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
    together: SplitResult | None,
    loads: list[BenchReport],
    path: Path,
) -> None:
    with plot.saved(Figure(figsize=(12, 7.5 if splits else 4), layout="constrained"), path) as figure:
        figure.suptitle(printable(f"Simulated: {profile}"))
        *above, below = figure.subfigures(1 + bool(splits), 1, squeeze=False)[:, 0]
        plot.against_load(below, loads)
        for axes in (part.subplots() for part in above):
            senders = [side.workers for finding in splits if (side := finding.split.prefill)]
            axes.plot(senders, [finding.rate for finding in splits], marker="o", label="disaggregated")
            if together is not None:
                axes.axhline(together.rate, color="C1", label=describe(profile, together.split))
            devices = profile.format_devices(max(finding.split.devices for finding in splits))
            axes.set(title=f"Requests a second at which 90% meet the limits, on {devices}", ylim=(0, None))
            axes.set_xlabel("Prefill workers. The other devices decode.")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid(alpha=0.25)
            axes.legend(frameon=False)
