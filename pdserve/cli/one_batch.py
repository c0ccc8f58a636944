"""`pdserve bench one-batch`: the engine alone."""

import argparse
import itertools
import statistics
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from pdserve import __version__
from pdserve.cli import flags
from pdserve.config import flag
from pdserve.system.logs import configure_logging
from pdserve.system.terminal import print_table

WORKER_FLAGS = (
    *("model", "revision", "device", "base_gpu_id", "load_format", "dtype", "kv_cache_dtype", "page_size", "threads"),
    *("chunked_prefill_size", "attention_backend", "disable_cuda_graph", "disable_overlap_schedule"),
)
SHOWN = 8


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
    several = {"nargs": "+", "metavar": "N"}
    text = "sequences; each size is timed (default: 1 16)"
    parser.add_argument("--batch-size", type=flags.PARSERS["few"], default=[1, 16], help=text, **several)  # type: ignore[arg-type]
    text = "tokens in each prompt; each length is timed (default: 512)"
    parser.add_argument("--input-len", type=flags.PARSERS["many"], default=[512], help=text, **several)  # type: ignore[arg-type]
    flags.add(parser, OPTIONS, OPTIONS)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from pdserve.loadgen import results
    from pdserve.system import devices

    configure_logging("bench", "warning")
    options, most = OneBatchOptions(**flags.values(arguments, OPTIONS)), max(arguments.batch_size)
    for path in (options.output_file, options.profile_dir and f"{options.profile_dir}/trace"):
        if path is not None:
            results.check_writable(Path(path))
    room = max(arguments.input_len) + options.output_len + 2 * (arguments.page_size or 64) + 64
    sizes = {"max_running_requests": most, "max_total_tokens": most * room}
    config = devices.resolve_config("colocated", flags.values(arguments, WORKER_FLAGS) | sizes)

    from pdserve.loadgen.one_batch import OneBatch
    from pdserve.sampling.params import SamplingParams

    bench, steps = OneBatch(config), options.output_len
    params = SamplingParams(steps, temperature=options.temperature, top_p=options.top_p)
    shapes = list(itertools.product(arguments.batch_size, arguments.input_len))
    kernels = bench.engine.model.decoder.kernels.name
    print(f"{bench.engine.model.dtype} weights on {kernels} kernels. Each figure is the median of {options.rounds}.")
    bench.time(1, max(arguments.input_len), steps, params)
    rounds = [[bench.time(*shape, steps, params) for _ in range(options.rounds)] for shape in shapes]
    rows = []
    for shape, own in zip(shapes, rounds, strict=True):
        columns = zip(
            *((t.prefill * 1e3, t.prefill_speed, statistics.mean(t.steps) * 1e3, t.decode_speed) for t in own),
            strict=True,
        )
        outside = [timing.outside_kernels for timing in own if timing.outside_kernels is not None]
        share = f"{statistics.median(outside):.1%}" if outside else "-"
        rows.append([*shape, *(f"{statistics.median(column):,.1f}" for column in columns), share])
    print_table("Batch|Prompt|Prefill, ms|Prefill tokens /s|Step, ms|Decode tokens /s|Step outside kernels", rows)
    if options.output_file is not None:
        settings = flags.values(arguments, [*WORKER_FLAGS, *OPTIONS]) | {"kernels": kernels}
        content = {"format": results.FORMAT, "pdserve": __version__, "settings": settings}
        results.save(content | {"batches": list(itertools.chain(*rounds))}, Path(options.output_file))
    for shape in shapes if options.profile_dir is not None else ():
        for trace, seconds in bench.profile(*shape, steps, params, Path(options.profile_dir or "")).items():
            _show_profile(trace, seconds)


def _show_profile(path: Path, seconds: Counter[str]) -> None:
    print(f"\n{path}")
    rows = ([name, f"{own * 1e3:,.1f}", f"{own / seconds.total():.1%}"] for name, own in seconds.most_common(SHOWN))
    print_table("Operation|ms|Share", rows)
