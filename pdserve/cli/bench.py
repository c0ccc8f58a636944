"""`pdserve bench`: load on any OpenAI-compatible or SGLang server, and `compare` for its saved runs."""

import argparse
import logging
import math
from collections.abc import Collection
from pathlib import Path
from urllib.parse import urlsplit

from pdserve.cli import flags, one_batch
from pdserve.cli.usage import UsageError
from pdserve.config import flag_name
from pdserve.errors import StartupError
from pdserve.loadgen.datasets import Dataset
from pdserve.loadgen.settings import BenchSettings
from pdserve.system.logs import configure_logging
from pdserve.system.processes import raise_descriptor_limit

log = logging.getLogger(__name__)

SETTINGS = flags.fields_of(BenchSettings)
DATASET = flags.fields_of(Dataset)
LIMITS = ("slo_ttft_ms", "slo_tpot_ms")


def define(parser: argparse.ArgumentParser) -> None:
    flags.add(parser, SETTINGS, SETTINGS)
    flags.add(parser.add_argument_group("the workload"), DATASET, DATASET)
    parser.set_defaults(run=run)
    commands = parser.add_subparsers(title="in place of a load", metavar="[one-batch | compare]", prog=parser.prog)
    text = "time and profile the engine with no server"
    one_batch.define(commands.add_parser("one-batch", help=text, description=text, allow_abbrev=False))
    text = "show saved runs side by side, and draw them"
    comparing = commands.add_parser("compare", help=text, description=text, allow_abbrev=False)
    comparing.add_argument("files", nargs="+", type=Path, metavar="FILE", help="an --output-file of `pdserve bench`")
    comparing.add_argument("--plot", type=Path, metavar="FILE", help="draw latency against load, as .png, .svg or .pdf")
    flags.add(comparing, LIMITS, SETTINGS)
    comparing.set_defaults(run=compare)


def check(arguments: argparse.Namespace, given: Collection[str]) -> list[str]:
    """Fills in `arguments`, and returns the flags that have no effect."""
    if arguments.run is not run:
        return []
    unused = check_dataset(arguments)
    settings = BenchSettings(**flags.values(arguments, SETTINGS))
    limited = settings.slo_ttft_ms is not None or settings.slo_tpot_ms is not None
    urls = filter(None, [settings.base_url, *settings.profiled])
    for wrong, reason in (
        (settings.sweep and not limited, "--sweep needs --slo-ttft-ms or --slo-tpot-ms"),
        (settings.sweep and settings.request_rate == math.inf, "--sweep starts at --request-rate, which cannot be inf"),
        (settings.sweep and settings.profile, "--profile traces one run, not a --sweep"),
        (settings.disable_stream and limited, "with --disable-stream no token is timed, so there can be no limits"),
        (settings.tokenize_prompt and settings.backend.endswith("chat"), "a chat takes text, not --tokenize-prompt"),
        (settings.profiled and not settings.profile, "a URL to profile needs --profile"),
        (
            settings.profile and settings.pd_separated and not settings.profiled,
            "--pd-separated needs --profile-prefill-url or --profile-decode-url",
        ),
        ("stream" in (settings.extra_request_body or {}), "use --disable-stream, not `stream` in --extra-request-body"),
        (any("@" in urlsplit(url).netloc for url in urls), "a URL may hold no password. Use --api-key."),
    ):
        if wrong:
            raise UsageError(reason)
    if settings.base_url is not None:
        unused += ["--host", "--port"]
    return [flag for flag in unused if flag in given]


def check_dataset(arguments: argparse.Namespace) -> list[str]:
    """Fills in --dataset-name, and returns the flags that this dataset does not read."""
    arguments.dataset_name = arguments.dataset_name or ("sharegpt" if arguments.dataset_path else "random-ids")
    unread = [name for name, field in DATASET.items() if arguments.dataset_name not in field.metadata["scope"].split()]
    if arguments.request_rate:
        unread.append("time_scale")
    return list(map(flag_name, dict.fromkeys(unread)))


def check_plot(path: Path) -> None:
    """Raises StartupError unless a plot can be drawn into a file of this name."""
    try:
        from pdserve.loadgen.plot import FORMATS
    except ImportError as error:
        raise StartupError(f"--plot needs the extra plot: pip install '.[plot]' ({error})") from None
    if path.suffix.lower() not in FORMATS:
        raise StartupError(f"--plot {path} must end in {', '.join(FORMATS)}")


def run(arguments: argparse.Namespace) -> None:
    import uvloop

    from pdserve.loadgen import sweep, tables
    from pdserve.loadgen.benchmark import benchmark

    configure_logging("bench")
    flags.log_unused(arguments)
    raise_descriptor_limit()
    settings = BenchSettings(**flags.values(arguments, SETTINGS))
    report = uvloop.run(benchmark(settings, Dataset(**flags.values(arguments, DATASET))))
    if settings.sweep:
        tables.show_reports([report])
        print(sweep.verdict(report.runs))
    else:
        tables.show_run(report.runs[0], report.limits)


def compare(arguments: argparse.Namespace) -> None:
    """`pdserve bench compare`. Limits on its command line replace those that the runs were saved with."""
    from pdserve.loadgen import results, tables

    configure_logging("bench")
    reports = list(map(results.load, arguments.files))
    asked = results.Slo(arguments.slo_ttft_ms, arguments.slo_tpot_ms)
    for report in reports:
        if asked != results.Slo():
            report.limits = asked
        for each in report.runs:
            each.summary = each.summarize(report.limits)
    if len({report.limits for report in reports}) > 1:
        log.warning("these runs have different limits. Give --slo-ttft-ms and --slo-tpot-ms to judge all by the same.")
    workload = [name for name in DATASET if name not in ("time_scale", "dataset_path")]
    if unequal := [name for name in workload if len({repr(report.settings.get(name)) for report in reports}) > 1]:
        log.warning("these runs differ in %s", ", ".join(map(flag_name, unequal)))
    tables.show_reports(reports)
    if arguments.plot is not None:
        check_plot(arguments.plot)
        from pdserve.loadgen.plot import draw

        draw(reports, arguments.plot)
