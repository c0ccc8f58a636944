"""`pdserve bench one-batch`: times prefill and decode in the engine, with no server."""

import argparse
import itertools
import statistics
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pdserve import __version__
from pdserve.cli import flags
from pdserve.config import WorkerConfig, flag
from pdserve.system.logs import configure_logging
from pdserve.system.terminal import print_table

if TYPE_CHECKING:
    from pdserve.loadgen.one_batch import BatchTiming

WORKER_FLAGS = (
    *("model", "revision", "device", "base_gpu_id", "load_format", "dtype", "quantization", "kv_cache_dtype"),
    *("page_size", "threads", "chunked_prefill_size", "attention_backend", "disable_cuda_graph"),
    *("disable_overlap_schedule", "json_model_override_args", "model_impl"),
)
SHOWN = 8  # operations of a profile


@dataclass(frozen=True)
class OneBatchOptions:
    output_len: int = flag(32, "many", "decode steps")
    temperature: float = flag(0.0, "amount", "above 0, the steps sample")
    top_p: float = flag(1.0, "fraction", "when they sample")
    rounds: int = flag(3, "few", "of each shape, after a warm-up")
    profile_dir: str | None = flag(
        None, "folder", "write torch traces of a further round there, and list its operations"
    )
    output_file: str | None = flag(None, "file", "save every step's time as JSON")


OPTIONS = flags.fields_of(OneBatchOptions)


def define(parser: argparse.ArgumentParser) -> None:
    flags.add(parser, WORKER_FLAGS)
    text = "sequences; each size is timed (default: 1 16)"
    parser.add_argument("--batch-size", type=flags.PARSERS["few"], nargs="+", default=[1, 16], metavar="N", help=text)
    text = "tokens in each prompt; each length is timed (default: 512)"
    parser.add_argument("--input-len", type=flags.PARSERS["many"], nargs="+", default=[512], metavar="N", help=text)
    flags.add(parser, OPTIONS, OPTIONS)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from pdserve.loadgen import results

    configure_logging("bench", "warning")
    options = OneBatchOptions(**flags.values(arguments, OPTIONS))
    if options.output_file is not None:
        results.check_writable(Path(options.output_file))
    if options.profile_dir is not None:
        results.check_writable(Path(options.profile_dir, "trace"))
    config = _config(arguments)

    from pdserve.loadgen.one_batch import OneBatch  # it imports torch, so only once the flags are known to be right
    from pdserve.sampling.params import SamplingParams

    bench = OneBatch(config)
    steps = options.output_len
    params = SamplingParams(steps, temperature=options.temperature, top_p=options.top_p)
    shapes = list(itertools.product(arguments.batch_size, arguments.input_len))
    kernels = bench.engine.model.decoder.kernels.name
    weight_type = bench.engine.model.quantization or bench.engine.model.dtype
    print(f"{weight_type} weights on {kernels} kernels. Each figure is the median of {options.rounds}.")
    bench.time(1, max(arguments.input_len), steps, params)  # to warm up
    rounds = [[bench.time(*shape, steps, params) for _ in range(options.rounds)] for shape in shapes]
    rows = [[*shape, *_medians(timings)] for shape, timings in zip(shapes, rounds, strict=True)]
    print_table("Batch|Prompt|Prefill, ms|Prefill tokens /s|Step, ms|Decode tokens /s|Step outside kernels", rows)

    if options.output_file is not None:
        settings = flags.values(arguments, [*WORKER_FLAGS, *OPTIONS]) | {"kernels": kernels}
        content = {"format": results.FORMAT, "pdserve": __version__, "settings": settings}
        results.save(content | {"batches": list(itertools.chain(*rounds))}, Path(options.output_file))
    if options.profile_dir is not None:
        for shape in shapes:
            for trace, seconds in bench.profile(*shape, steps, params, Path(options.profile_dir)).items():
                _show_profile(trace, seconds)


def _config(arguments: argparse.Namespace) -> WorkerConfig:
    """A worker whose KV cache holds the largest batch of the longest prompts, with pages to spare."""
    from pdserve.system import devices

    batch_size = max(arguments.batch_size)
    tokens_each = max(arguments.input_len) + arguments.output_len + 2 * (arguments.page_size or 64) + 64
    sizes = {"max_running_requests": batch_size, "max_total_tokens": batch_size * tokens_each}
    return devices.resolve_config("colocated", flags.values(arguments, WORKER_FLAGS) | sizes)


def _medians(timings: "list[BatchTiming]") -> list[str]:
    """The figures of one shape's row."""
    columns = (
        [timing.prefill * 1e3 for timing in timings],
        [timing.prefill_speed for timing in timings],
        [statistics.mean(timing.steps) * 1e3 for timing in timings],
        [timing.decode_speed for timing in timings],
    )
    outside = [timing.outside_kernels for timing in timings if timing.outside_kernels is not None]
    outside_kernels = f"{statistics.median(outside):.1%}" if outside else "-"
    return [*(f"{statistics.median(column):,.1f}" for column in columns), outside_kernels]


def _show_profile(path: Path, seconds: Counter[str]) -> None:
    print(f"\n{path}")
    rows = ([name, f"{own * 1e3:,.1f}", f"{own / seconds.total():.1%}"] for name, own in seconds.most_common(SHOWN))
    print_table("Operation|ms|Share", rows)
