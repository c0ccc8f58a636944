"""`pdserve plan`: how many workers of each role a workload needs."""

import argparse
import logging
from collections.abc import Collection
from pathlib import Path

from pdserve.cli import bench, flags, lb, profile
from pdserve.cli.usage import UsageError
from pdserve.loadgen.datasets import TEXT_DATASETS, Dataset
from pdserve.planner.options import PlanOptions
from pdserve.system.logs import configure_logging

OPTIONS = flags.fields_of(PlanOptions)


def define(parser: argparse.ArgumentParser) -> None:
    flags.add(parser, OPTIONS, OPTIONS)
    lb.define_policy(parser)
    lb.define_balancing(parser)
    flags.add(parser.add_argument_group("the workload"), bench.DATASET, bench.DATASET)
    parser.set_defaults(run=run)
    commands = parser.add_subparsers(title="first", metavar="[profile]", prog=parser.prog)
    text = "measure a worker and a link, or estimate a GPU's"
    profile.define(commands.add_parser("profile", help=text, description=text, allow_abbrev=False))


def check(arguments: argparse.Namespace, given: Collection[str]) -> list[str]:
    """Fills in `arguments`, and returns the flags that have no effect."""
    if arguments.run is not run:
        return profile.check(arguments, given)
    unused = bench.check_dataset(arguments)
    options = PlanOptions(**flags.values(arguments, OPTIONS))
    has_rate = options.request_rate is not None or arguments.dataset_name == "mooncake"
    has_split = options.decode is not None
    for wrong, reason in (
        (has_split != (options.prefill is not None), "--prefill and --decode go together"),
        (has_split and options.devices, "give --devices, or --prefill and --decode, but not both"),
        (not (has_split or has_rate or options.devices), "give --devices, --request-rate, or --prefill and --decode"),
        (
            not (options.slo_ttft_ms or (has_split and has_rate)),
            "a search needs --slo-ttft-ms, or no queue would be too long",
        ),
        (arguments.auto_balance and not options.prefill, "--auto-balance starts from --prefill and --decode workers"),
    ):
        if wrong:
            raise UsageError(reason)
    if not arguments.auto_balance:
        unused += [flag for flag in lb.AUTO_BALANCE_FLAGS if flag != "--slo-tpot-ms"]
    if arguments.dataset_name not in TEXT_DATASETS:
        unused.append("--tokenizer")
    if options.devices:
        unused.append("--time-scale")
    if options.prefill == 0:
        unused += ["--prefill-size", "--link-gbps"]
    return [flag for flag in dict.fromkeys(unused) if flag in given]


def run(arguments: argparse.Namespace) -> None:
    from pdserve.loadgen.results import check_writable
    from pdserve.planner.plan import CapacityPlanner
    from pdserve.planner.profile import load

    configure_logging("plan")
    logging.getLogger("router").setLevel(logging.ERROR)  # it would announce each simulated cluster
    flags.log_unused(arguments)
    options = PlanOptions(**flags.values(arguments, OPTIONS))
    for path in filter(None, (options.plot, options.helm_values)):
        check_writable(Path(path))
    if options.plot is not None:
        bench.check_plot(Path(options.plot))
    dataset = Dataset(**flags.values(arguments, bench.DATASET))
    CapacityPlanner(
        load(Path(options.profile)), dataset, options, arguments.policy, lb.auto_balance_settings(arguments)
    ).run()
