"""Run as `python -m bench.gpu`. It needs no network and no checkpoint."""

import argparse
import gc
import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from bench.figures import Figure
from bench.gpu import attention, handover, model, steps


def main(folder: Path) -> None:
    parts: dict[str, Callable[[], Iterator[Figure]]] = {
        "triton": partial(steps.figures, folder, "triton"),
        "flashinfer": partial(steps.figures, folder, "flashinfer"),
        "attention": attention.figures,
        "handover": partial(handover.figures, folder),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    chosen = parser.parse_args().only
    if not torch.cuda.is_available():
        parser.exit(1, "error: this needs an NVIDIA GPU, and a CUDA build of torch\n")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Figure | Measured | Target | |\n|---|---|---|---|")
    for name in chosen:
        if name in ("flashinfer", "attention") and importlib.util.find_spec("flashinfer") is None:
            print(f"| {name} | | | not measured: install 'pdserve[cuda]' |")
            continue
        for figure in parts[name]():
            print(figure, flush=True)
        gc.collect()
        torch.cuda.empty_cache()


with tempfile.TemporaryDirectory() as scratch:
    main(model.save_config(Path(scratch)))
