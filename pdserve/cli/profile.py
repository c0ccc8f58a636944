"""`pdserve plan profile`: times workers that it starts or is given, or estimates those of a GPU."""

import argparse
import contextlib
from collections.abc import AsyncGenerator, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pdserve.cli import flags, speculation
from pdserve.cli.usage import UsageError
from pdserve.config import WorkerConfig, flag, flag_name
from pdserve.planner.gpus import GPUS, GpuSpec
from pdserve.system.cluster_key import read_keys
from pdserve.system.logs import configure_logging

if TYPE_CHECKING:
    from pdserve.planner.profile import HardwareProfile


MODEL_FLAGS = (
    *("revision", "dtype", "quantization", "kv_cache_dtype", "page_size", "chunked_prefill_size"),
    *("max_running_requests", "context_length", "max_mamba_cache_size", "max_total_tokens", "mem_fraction_static"),
    *("json_model_override_args", "model_impl"),
    *("speculative_algorithm", *speculation.DRAFT_MODEL_FIELDS, *speculation.LENGTH_FIELDS),
)
STARTUP_FLAGS = ("device", "base_gpu_id", "load_format", "attention_backend", "commit_pool")
LINK_FLAGS = ("transfer_backend", "transfer_protocol", "ib_device", "cluster_key_file", "api_key")


@dataclass(frozen=True)
class ProfileOptions:
    model: str | None = flag(None, "text", "a Hugging Face hub name, or a folder")
    output_file: str = flag("profile.json", "file", "where to save it")
    seconds: float = flag(45.0, "seconds", "to spend on timing, over all the sizes")


OPTIONS = flags.fields_of(ProfileOptions)


def define(parser: argparse.ArgumentParser) -> None:
    flags.add(parser, OPTIONS, OPTIONS)
    text = "the cores or GPUs of one worker; each is profiled (default: all of this machine's, a half and a quarter)"
    parser.add_argument("--sizes", nargs="+", type=flags.PARSERS["few"], metavar="N", help=text)
    text = "time these idle decode workers, one of each size, and their link to here, in place of a --model"
    parser.add_argument("--workers", nargs="+", type=flags.PARSERS["url"], metavar="URL", help=text)
    text = f"measure nothing, and estimate for {', '.join(GPUS)}, or TFLOPS,GB,MEMORY_GB/S,PEER_GB/S[,FP8_TFLOPS]"
    parser.add_argument("--gpu", type=_gpu, metavar="NAME", help=text)
    flags.add(
        parser.add_argument_group("the workers"),
        [*MODEL_FLAGS, *STARTUP_FLAGS, *LINK_FLAGS],
        speculative_algorithm="none",
    )
    parser.set_defaults(run=run, disable_adaptive_speculation=False)


def check(arguments: argparse.Namespace, given: Collection[str]) -> list[str]:
    """Sorts --sizes, and returns the flags that have no effect."""
    if (arguments.model is None) == (arguments.workers is None):
        raise UsageError("a profile needs either --model or --workers")
    if arguments.gpu and arguments.workers:
        raise UsageError("--gpu estimates for a --model, and times no --workers")
    arguments.sizes = arguments.sizes and sorted(set(arguments.sizes))
    unused = []
    if arguments.gpu:
        unused = [*STARTUP_FLAGS, *LINK_FLAGS, "seconds"]
    elif arguments.workers:
        unused = [*MODEL_FLAGS, *STARTUP_FLAGS, "sizes"]
    unused = [name for name in map(flag_name, unused) if name in given]
    return unused if arguments.workers else speculation.check(arguments, given, unused)


def run(arguments: argparse.Namespace) -> None:
    import uvloop

    from pdserve.loadgen import results
    from pdserve.planner.report import show_profile

    configure_logging("profile")
    path = Path(arguments.output_file)
    results.check_writable(path)
    profile = _estimate(arguments) if arguments.gpu else uvloop.run(_measure(arguments))
    results.save(profile, path)
    show_profile(profile)
    print(f"\nSaved as {path}.")


def _gpu(text: str) -> tuple[str, GpuSpec]:
    """What to call the GPU that --gpu names or describes, and its figures."""
    if text.lower() in GPUS:
        return f"an NVIDIA {text.upper()}", GPUS[text.lower()]
    if len(figures := text.split(",")) not in (4, 5):
        raise argparse.ArgumentTypeError(f"{text!r} is neither one of {', '.join(GPUS)}, nor four or five numbers")
    gpu = GpuSpec(*map(flags.PARSERS["factor"], figures))
    return f"a GPU of {gpu.tflops:g} TFLOPS and {gpu.memory_gb:g} GB", gpu


def _estimate(arguments: argparse.Namespace) -> "HardwareProfile":
    from pdserve.models.loading.hub import locate_served_model
    from pdserve.planner.estimate import GpuEstimator
    from pdserve.system import devices

    name, gpu = arguments.gpu
    config = devices.config_for_device("decode", "cuda", flags.values(arguments, ["model", *MODEL_FLAGS]))
    flags.log_unused(arguments)
    folder = locate_served_model(config, weights=False)
    return GpuEstimator(config, folder, gpu).profile(name, arguments.sizes)


async def _measure(arguments: argparse.Namespace) -> "HardwareProfile":
    from pdserve.cli.profiled_workers import ProfiledWorkers
    from pdserve.planner.probes import measure

    async def given() -> AsyncGenerator[str, None]:
        for url in arguments.workers:
            yield url

    keys = read_keys(arguments.cluster_key_file)
    link_config = WorkerConfig("decode", **flags.values(arguments, LINK_FLAGS))
    if arguments.workers:
        num_workers = len(arguments.workers)
        workers = given()
        flags.log_unused(arguments)
    else:
        started = ProfiledWorkers(
            flags.values(arguments, ["model", *MODEL_FLAGS, *STARTUP_FLAGS, *LINK_FLAGS]), keys, arguments.sizes
        )
        num_workers = len(started.sizes)
        workers = started.start_each()
        flags.log_unused(arguments, started.config)
    async with contextlib.aclosing(workers):
        return await measure(workers, arguments.seconds / num_workers, link_config, keys)
