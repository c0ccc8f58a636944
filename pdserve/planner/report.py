"""Prints profiles, and the results of a search, to a terminal."""

import shlex
import statistics
from collections.abc import Mapping

from pdserve.config import flag_name
from pdserve.loadgen import sweep
from pdserve.loadgen.tables import median_and_p90
from pdserve.loadgen.workload import BenchRequest
from pdserve.planner.cluster import ClusterSplit, RolePool
from pdserve.planner.costs import AttentionSpan
from pdserve.planner.profile import HardwareProfile, LinkProfile, WorkerProfile
from pdserve.planner.search import SplitResult
from pdserve.planner.speculation import SpeculationModel
from pdserve.state.layout import CacheGroup
from pdserve.system.machine import format_bytes
from pdserve.system.terminal import format_number, print_table, printable

SHORT_RUN = 5  # times a request's own duration. Arrivals that are over sooner show no lasting load.
BUSY_LINK = 0.7  # of its bandwidth
TIE = 1.05  # the ratio of two rates that count as level
GBITS_PER_BYTE = 8e-9


def describe(profile: HardwareProfile, split: ClusterSplit) -> str:
    """Such as `3 prefill of 1 GPU + 1 decode of 2 GPUs`."""
    return " + ".join(
        f"{pool.workers} {role if split.prefill else 'colocated'} of {profile.format_devices(pool.size.devices)}"
        for role, pool in split.pools.items()
    )


def flags_of(pool: RolePool) -> dict[str, int]:
    """The flags that a role's workers need beyond those of the profile."""
    return pool.size.flags | ({} if pool.chunk == pool.size.chunk else {"chunked_prefill_size": pool.chunk})


def show_heading(profile: HardwareProfile) -> None:
    """Prints the model and the hardware, and the flags without which a worker would not match the profile."""
    print(printable(str(profile)))
    if profile.flags:
        print(printable(f"Every worker takes {_as_text(profile.flags)}"))


def _as_text(flags: Mapping[str, object]) -> str:
    return " ".join(f"{flag_name(name)} {shlex.quote(str(value))}" for name, value in flags.items())


def show(profile: HardwareProfile, results: list[SplitResult], rate_head: str) -> None:
    """Prints a row for each result. `rate_head` is the heading of their rates."""
    heads = f"Workers|Devices|{rate_head}|Within limits|Goodput /s|First token, ms|Per token, ms|Their flags"
    print_table(heads, (_row(profile, result) for result in results))
    print("\nTimes are median / 90%.")


def _row(profile: HardwareProfile, result: SplitResult) -> list[object]:
    assert result.outcome.run is not None
    summary = result.outcome.run.summary
    rate = format_number(result.rate) if result.rate else "none"
    flags = (_as_text(flags_of(pool)) or "none" for pool in result.split.pools.values())
    return [
        describe(profile, result.split),
        result.split.devices,
        "any" if result.unbounded else rate,
        f"{summary['slo_attainment']:.0%}",
        format_number(summary["goodput"]),
        median_and_p90(summary, "ttft"),
        median_and_p90(summary, "tpot"),
        " + ".join(flags).replace("none + none", "none"),
    ]


def show_drafts(speculation: SpeculationModel, size: WorkerProfile, requests: list[BenchRequest]) -> None:
    """Prints the best length of drafts for some batches of a worker, whose requests are halfway through."""
    length = statistics.fmean(request.input_tokens + request.output_tokens / 2 for request in requests)
    span = AttentionSpan(size.layout.components, size.layout.tp_size)
    rows = []
    for batch_size in sorted({min(each, size.max_running) for each in (1, 4, 16, 64, size.max_running)}):
        work = span.decoding([length] * batch_size)
        choice = speculation.best_choice(size, work)
        speedup = size.costs.seconds(work) / choice.seconds_per_token
        rows.append([batch_size, choice.num_drafts, f"{choice.accept_length:.2f}", f"{speedup:.2f}"])
    print_table("Decode batch|Drafts|Accept length|Speed-up", rows)
    print()


def winner(
    profile: HardwareProfile, disaggregated: SplitResult | None, colocated: SplitResult | None, *, by_devices: bool
) -> tuple[SplitResult | None, str]:
    """The one with fewer devices, or else the higher rate, and a sentence on why. Colocated serving wins a tie."""
    if not (disaggregated and disaggregated.rate):
        if colocated and colocated.rate:
            return colocated, "Colocated serving wins: no disaggregated layout fits and meets the limits."
        enough = f"{sweep.MIN_ATTAINMENT:.0%}"
        return None, f"No layout gets {enough} of the requests within the limits, even when it is idle."
    if not (colocated and colocated.rate):
        return disaggregated, "Disaggregated serving wins: no colocated layout fits and meets the limits."

    if by_devices:
        gain = colocated.split.devices / disaggregated.split.devices
        is_tie = gain == 1
        few, many = map(profile.format_devices, sorted((disaggregated.split.devices, colocated.split.devices)))
        reason = f"it needs {few}, not {many}"
    else:
        gain = disaggregated.rate / colocated.rate
        is_tie = 1 / TIE < gain < TIE
        reason = f"it takes {max(gain, 1 / gain):.2f} times the rate"
        if disaggregated.unbounded or colocated.unbounded:
            reason = "it meets the limits even when all the requests come at once"
    if is_tie:
        return colocated, "The two are level, so colocated serving wins: it is simpler."
    if gain > 1:
        return disaggregated, f"Disaggregated serving wins: {reason}."
    return colocated, f"Colocated serving wins: {reason}."


def bandwidth(result: SplitResult, link: LinkProfile) -> str:
    """What a disaggregated split asks of its link for KV transfer, and what it has."""
    outcome = result.outcome
    prefill, decode = result.split
    assert outcome.run is not None and prefill is not None
    gbits = outcome.sent_bytes * GBITS_PER_BYTE
    mean = gbits / max(1e-9, outcome.run.duration)
    needed = gbits / max(1e-9, outcome.prefill_seconds)
    num_ranks = min(prefill.size.layout.num_ranks, decode.size.layout.num_ranks)
    available = link.bytes_per_second * GBITS_PER_BYTE * num_ranks
    text = (
        f"Disaggregated, state crosses at {format_number(mean)} Gbit/s in all. To keep up, a prefill worker "
        f"needs {format_number(needed)} Gbit/s, and has {format_number(available)} ({link.backend})."
    )
    return f"{text} The link holds it back." if needed > BUSY_LINK * available else text


def caveats(result: SplitResult) -> list[str]:
    """Whatever makes a result mean less than it seems to."""
    run = result.outcome.run
    assert run is not None
    warnings = []
    if failed := run.summary["failed"]:
        warnings.append(f"{failed:,} requests are longer than a worker's context or pool, and count as failed")
    last_arrival_ms = run.requests[-1].start * 1000
    if result.unbounded or last_arrival_ms < SHORT_RUN * run.summary.get("mean_e2e_latency_ms", 0):
        warnings.append(
            "the run is over before its queues have settled, so lasting load will fare worse. Raise --num-prompts"
        )
    return warnings


def show_profile(profile: HardwareProfile) -> None:
    """Prints a few telling speeds for each size of worker, and each link's."""
    show_heading(profile)
    length = min(512, profile.context)
    rows = []
    for size in profile.sizes:
        span = AttentionSpan(size.layout.components, size.layout.tp_size)
        prefill_speed = length / sum(map(size.costs.seconds, span.prefill(length, size.chunk)))
        step_ms = (1000 * size.costs.seconds(span.decoding([length] * batch)) for batch in (1, 16))
        pool_tokens = size.layout.pages[CacheGroup.FULL] * size.layout.page_size
        figures = (prefill_speed, *step_ms, pool_tokens or None)
        weights = format_bytes(size.weight_bytes)
        rows.append([profile.format_devices(size.devices), *map(format_number, figures), weights])
    print_table(f"Worker|Prefill of {length}, tokens /s|Step of 1, ms|Step of 16, ms|Pool, tokens|Weights", rows)
    links = (
        [link.backend, format_number(link.bytes_per_second * GBITS_PER_BYTE), format_number(link.round_trip * 1000)]
        for link in profile.links
    )
    print_table("Link|Gbit/s|Round trip, ms", links)
