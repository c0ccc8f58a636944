"""Run as `python -m bench.gpu`. It needs no network and no checkpoint."""

import argparse
import gc
import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from bench.gpu import attention, handover, quantized, steps, verification
from bench.gpu.model import REHEARSAL, StepWorkload
from bench.harness.figures import Figure

PARTS: dict[str, Callable[[Path, StepWorkload], Iterator[Figure]]] = {
    "triton": lambda folder, workload: steps.figures(folder, workload, "triton"),
    "flashinfer": lambda folder, workload: steps.figures(folder, workload, "flashinfer"),
    "verification": lambda folder, workload: verification.figures(folder, workload, "triton"),
    "flashinfer-verification": lambda folder, workload: verification.figures(folder, workload, "flashinfer"),
    "attention": lambda folder, workload: attention.figures(),
    "quantized": lambda folder, workload: quantized.figures(workload),
    "flashinfer-fp8": lambda folder, workload: quantized.flashinfer_figures(workload),
    "handover": handover.figures,
}
NEED_FLASHINFER = ("flashinfer", "flashinfer-verification", "attention", "flashinfer-fp8")


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rehearse", action="store_true", help="on a tiny model with TRITON_INTERPRET=1; no figures")
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        parser.exit(1, "error: this needs an NVIDIA GPU, and a CUDA build of torch\n")
    workload = REHEARSAL if options.rehearse else StepWorkload()
    workload.save_config(folder)
    hardware = "A rehearsal on the CPU" if options.rehearse else torch.cuda.get_device_name()
    print(f"{hardware}, torch {torch.__version__}\n")
    print("| Figure | Measured | Target | |\n|---|---|---|---|")
    for name in options.only:
        if name in NEED_FLASHINFER and (options.rehearse or not importlib.util.find_spec("flashinfer")):
            print(f"| {name} | | | not measured: it needs a GPU and 'pdserve[cuda]' |")
            continue
        for figure in PARTS[name](folder, workload):
            print(f"| {figure.name} | | | rehearsed, not measured |" if options.rehearse else figure, flush=True)
        gc.collect()
        torch.cuda.empty_cache()


with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch))
