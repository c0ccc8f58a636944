"""Profiles and findings, for a terminal."""

from pdserve.config import flag_name
from pdserve.loadgen import sweep
from pdserve.planner.cluster import ClusterSplit, RolePool
from pdserve.planner.costs import AttentionSpan
from pdserve.planner.profile import HardwareProfile, LinkProfile
from pdserve.planner.search import SplitResult
from pdserve.state.layout import CacheGroup
from pdserve.system.terminal import format_number, print_table, printable

SHORT_RUN = 5  # times a request's own duration
BUSY_LINK = 0.7
TIE = 1.05


def describe(profile: HardwareProfile, split: ClusterSplit) -> str:
    sides = split.pools.items()
    kinds = (
        f"{s.workers} {role if split.prefill else 'colocated'} of {profile.format_devices(s.size.devices)}"
        for role, s in sides
    )
    return " + ".join(kinds)


def flags_of(side: RolePool) -> dict[str, int]:
    return side.size.flags | ({} if side.chunk == side.size.chunk else {"chunked_prefill_size": side.chunk})


def show(profile: HardwareProfile, findings: list[SplitResult], rate_head: str) -> None:
    heads = f"Workers|Devices|{rate_head}|Within limits|Goodput /s|First token, ms|Per token, ms|Their flags"
    print_table(heads, (_row(profile, finding) for finding in findings))
    print("\nTimes are median / 90%.")


def _row(profile: HardwareProfile, finding: SplitResult) -> list[object]:
    assert finding.outcome.run is not None
    split, figures = finding.split, finding.outcome.run.summary
    times = (
        " / ".join(format_number(figures.get(f"{k}_{name}_ms")) for k in ("median", "p90")) for name in ("ttft", "tpot")
    )
    rate = "any" if finding.unbounded else format_number(finding.rate) if finding.rate else "none"
    words = (
        " ".join(f"{flag_name(name)} {value}" for name, value in flags_of(s).items()) for s in split.pools.values()
    )
    good = f"{figures['slo_attainment']:.0%}", format_number(figures["goodput"])
    return [
        describe(profile, split),
        split.devices,
        rate,
        *good,
        *times,
        " + ".join(each or "none" for each in words).replace("none + none", "none"),
    ]


def winner(
    profile: HardwareProfile, apart: SplitResult | None, together: SplitResult | None, *, by_devices: bool
) -> tuple[SplitResult | None, str]:
    """A tie goes to colocated serving, which is simpler."""
    apart, together = (each if each and each.rate else None for each in (apart, together))
    if apart is None or together is None:
        if (only := apart or together) is None:
            return (
                None,
                f"No layout gets {sweep.MIN_ATTAINMENT:.0%} of the requests within the limits, even when it is idle.",
            )
        other = "colocated" if apart else "disaggregated"
        return (
            only,
            f"{'Disaggregated' if apart else 'Colocated'} serving wins: no {other} layout fits and meets the limits.",
        )
    if by_devices:
        gain = together.split.devices / apart.split.devices
        few, many = (profile.format_devices(n) for n in sorted((apart.split.devices, together.split.devices)))
        margin, tied = f"it needs {few}, not {many}", gain == 1
    else:
        gain = apart.rate / together.rate
        margin, tied = f"it takes {max(gain, 1 / gain):.2f} times the rate", 1 / TIE < gain < TIE
    if not by_devices and (apart.unbounded or together.unbounded):
        margin = "it meets the limits even when all the requests come at once"
    if tied:
        return together, "The two are level, so colocated serving wins: it is simpler."
    return (
        (apart, f"Disaggregated serving wins: {margin}.")
        if gain > 1
        else (together, f"Colocated serving wins: {margin}.")
    )


def bandwidth(finding: SplitResult, link: LinkProfile) -> str:
    outcome, (prefill, decode) = finding.outcome, finding.split
    assert outcome.run is not None and prefill is not None
    ranks = min(prefill.size.layout.num_ranks, decode.size.layout.num_ranks)
    mean, peak = (
        outcome.sent_bytes * 8e-9 / max(1e-9, seconds) for seconds in (outcome.run.duration, outcome.prefill_seconds)
    )
    has = link.bytes_per_second * 8e-9 * ranks
    return (
        f"Disaggregated, state crosses at {format_number(mean)} Gbit/s in all. To keep up, a prefill worker "
        f"needs {format_number(peak)} Gbit/s, and has {format_number(has)} ({link.backend})."
    ) + " The link holds it back." * (peak > BUSY_LINK * has)


def caveats(finding: SplitResult) -> list[str]:
    run, said = finding.outcome.run, []
    assert run is not None
    if failed := run.summary["failed"]:
        said.append(f"{failed:,} requests are longer than a worker's context or pool, and count as failed")
    arriving = run.requests[-1].start
    if finding.unbounded or arriving * 1000 < SHORT_RUN * run.summary.get("mean_e2e_latency_ms", 0):
        said.append(
            "the run is over before its queues have settled, so lasting load will fare worse. Raise --num-prompts"
        )
    return said


def show_profile(profile: HardwareProfile) -> None:
    print(printable(str(profile)))
    rows, length = [], min(512, profile.context)
    for size in profile.sizes:
        reach, costs = AttentionSpan(size.layout.components), size.costs
        prefill = length / sum(map(costs.seconds, reach.prefill(length, size.chunk)))
        steps = (1000 * costs.seconds(reach.decoding([length] * batch)) for batch in (1, 16))
        pool = size.layout.pages[CacheGroup.FULL] * size.layout.page_size
        rows.append([profile.format_devices(size.devices), *map(format_number, (prefill, *steps, pool or None))])
    print_table(f"Worker|Prefill of {length}, tokens /s|Step of 1, ms|Step of 16, ms|Pool, tokens", rows)
    links = (
        [link.backend, format_number(link.bytes_per_second * 8e-9), format_number(link.round_trip * 1000)]
        for link in profile.links
    )
    print_table("Link|Gbit/s|Round trip, ms", links)
