"""`pdserve plan profile`: times workers that it starts or is given, or estimates those of a GPU."""

import argparse
import contextlib
from collections.abc import AsyncGenerator, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pdserve.cli import flags
from pdserve.cli.spellings import UsageError
from pdserve.cluster_key import read_keys
from pdserve.config import WorkerConfig, flag, spelling
from pdserve.logs import configure_logging
from pdserve.planner.gpus import GPUS, Gpu

if TYPE_CHECKING:
    from pdserve.planner.profile import Profile


OF_MODEL = (
    *("revision", "dtype", "kv_cache_dtype", "page_size", "chunked_prefill_size", "max_running_requests"),
    *("context_length", "max_mamba_cache_size", "max_total_tokens", "mem_fraction_static"),
)
OF_START = ("device", "base_gpu_id", "load_format", "attention_backend", "commit_pool")
OF_LINK = ("transfer_backend", "transfer_protocol", "ib_device", "cluster_key_file", "api_key")


@dataclass(frozen=True)
class Options:
    model: str | None = flag(None, "text", "a Hugging Face hub name, or a folder")
    output_file: str = flag("profile.json", "file", "where to save it")
    seconds: float = flag(45.0, "seconds", "to spend on timing, over all the sizes")


OPTIONS = flags.fields_of(Options)


def define(parser: argparse.ArgumentParser) -> None:
    flags.add(parser, OPTIONS, OPTIONS)
    text = "the cores or GPUs of one worker; each is profiled (default: all of this machine's, a half and a quarter)"
    parser.add_argument("--sizes", nargs="+", type=flags.PARSERS["few"], metavar="N", help=text)
    text = "time these idle decode workers, one of each size, and their link to here, in place of a --model"
    parser.add_argument("--workers", nargs="+", type=flags.PARSERS["url"], metavar="URL", help=text)
    text = f"measure nothing, and estimate for {', '.join(GPUS)}, or TFLOPS,GB,MEMORY_GB/S,PEER_GB/S"
    parser.add_argument("--gpu", type=_gpu, metavar="NAME", help=text)
    flags.add(parser.add_argument_group("the workers"), [*OF_MODEL, *OF_START, *OF_LINK])
    parser.set_defaults(run=run)


def check(arguments: argparse.Namespace, given: Collection[str]) -> list[str]:
    if (arguments.model is None) == (arguments.workers is None):
        raise UsageError("a profile needs either --model or --workers")
    if arguments.gpu and arguments.workers:
        raise UsageError("--gpu estimates for a --model, and times no --workers")
    arguments.sizes = arguments.sizes and sorted(set(arguments.sizes))
    moot = (
        [*OF_START, *OF_LINK, "seconds"] if arguments.gpu else [*OF_MODEL, *OF_START, "sizes"] * bool(arguments.workers)
    )
    return [name for name in map(spelling, moot) if name in given]


def run(arguments: argparse.Namespace) -> None:
    import uvloop

    from pdserve.loadgen import results
    from pdserve.planner.report import show_profile

    configure_logging("profile")
    results.check_writable(path := Path(arguments.output_file))
    profile = _estimate(arguments) if arguments.gpu else uvloop.run(_measure(arguments))
    results.save(profile, path)
    show_profile(profile)
    print(f"\nSaved as {path}.")


def _gpu(text: str) -> tuple[str, Gpu]:
    if text.lower() in GPUS:
        return f"an NVIDIA {text.upper()}", GPUS[text.lower()]
    if len(figures := text.split(",")) != len(Gpu._fields):
        raise argparse.ArgumentTypeError(f"{text!r} is neither one of {', '.join(GPUS)}, nor four numbers")
    gpu = Gpu(*map(flags.PARSERS["factor"], figures))
    return f"a GPU of {gpu.tflops:g} TFLOPS and {gpu.memory_gb:g} GB", gpu


def _estimate(arguments: argparse.Namespace) -> "Profile":
    from pdserve import devices
    from pdserve.models.config import read_config
    from pdserve.models.files import locate
    from pdserve.planner.estimate import Estimate

    config, (name, gpu) = (
        devices.settings("decode", "cuda", flags.values(arguments, ["model", *OF_MODEL])),
        arguments.gpu,
    )
    flags.log_unused(arguments)
    model = read_config(locate(config.model, config.revision, weights=False))
    return Estimate(config, model, gpu).profile(name, arguments.sizes)


async def _measure(arguments: argparse.Namespace) -> "Profile":
    from pdserve.cli.specimens import Specimens
    from pdserve.planner.probes import measure

    async def given() -> AsyncGenerator[str, None]:
        for url in arguments.workers:
            yield url

    keys, ours = read_keys(arguments.cluster_key_file), WorkerConfig("decode", **flags.values(arguments, OF_LINK))
    if arguments.workers:
        count, workers = len(arguments.workers), given()
        flags.log_unused(arguments)
    else:
        started = Specimens(flags.values(arguments, ["model", *OF_MODEL, *OF_START, *OF_LINK]), keys, arguments.sizes)
        count, workers = len(started.sizes), started.each()
        flags.log_unused(arguments, started.config)
    async with contextlib.aclosing(workers):
        return await measure(workers, arguments.seconds / count, ours, keys)
