"""Runs as tables for a terminal."""

import math

from pdserve.loadgen.results import BenchReport, BenchRun, Slo
from pdserve.system.terminal import format_number, print_table

LATENCIES = {"ttft": "First token", "tpot": "Each further token", "itl": "Gap between tokens", "e2e_latency": "Request"}
KINDS = {"mean": "Mean", "median": "Median", "p90": "90%", "p99": "99%", "max": "Longest"}


def show_run(run: BenchRun, limits: Slo) -> None:
    """Prints one run's throughput and latencies."""
    figures = run.summary
    cached = f" ({figures['total_cached_tokens']:,} cached)" if "total_cached_tokens" in figures else ""
    print(
        f"{figures['completed']:,} requests were answered and {figures['failed']:,} failed in {run.duration:,.1f} s, "
        f"with {figures['concurrency']:,.1f} open on average."
    )
    if "accept_length" in figures:
        print(f"With speculative decoding, the accept length was {figures['accept_length']:.2f} tokens a step.")
    rows = [
        ["Requests", f"{figures['completed']:,}", format_number(figures["request_throughput"])],
        ["Prompt tokens", f"{figures['total_input_tokens']:,}{cached}", format_number(figures["input_throughput"])],
        ["Answer tokens", f"{figures['total_output_tokens']:,}", format_number(figures["output_throughput"])],
    ]
    if limits != Slo():
        rows.append(
            [
                "Goodput: requests within the limits",
                f"{figures['slo_attainment']:.1%}",
                format_number(figures["goodput"]),
            ]
        )
    print_table("Throughput|In all|A second", rows)
    known = (name for name in LATENCIES if f"mean_{name}_ms" in figures)
    spreads = ([LATENCIES[name], *(format_number(figures[f"{kind}_{name}_ms"]) for kind in KINDS)] for name in known)
    print_table("|".join(["Latency, ms", *KINDS.values()]), spreads)


def show_reports(reports: list[BenchReport]) -> None:
    """Prints a row for each run of each report."""
    heads = "Run|Offered /s|Failed|Within limits|Goodput /s|Tokens /s|First token, ms|Per token, ms|99% gap, ms"
    print_table(heads, (_row(report.label, run) for report in reports for run in by_rate(report)))
    print("\nThe first and each further token are given as median / 90%.")


def by_rate(report: BenchReport) -> list[BenchRun]:
    return sorted(report.runs, key=lambda run: run.request_rate or math.inf)


def median_and_p90(summary: dict[str, float], latency: str) -> str:
    """One of `LATENCIES` in a run's summary, as a table's cell."""
    return " / ".join(format_number(summary.get(f"{kind}_{latency}_ms")) for kind in ("median", "p90"))


def _row(label: str, run: BenchRun) -> list[object]:
    summary = run.summary
    return [
        label,
        "all at once" if run.request_rate is None else format_number(run.request_rate),
        summary["failed"],
        f"{summary['slo_attainment']:.0%}",
        format_number(summary["goodput"]),
        format_number(summary["output_throughput"]),
        median_and_p90(summary, "ttft"),
        median_and_p90(summary, "tpot"),
        format_number(summary.get("p99_itl_ms")),
    ]
