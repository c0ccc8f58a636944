"""From a model folder to a model on the chosen kernels, with the fingerprint that peers compare."""

import importlib
import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from pdserve import machine
from pdserve.errors import StartupError
from pdserve.kernels import choose_kernels
from pdserve.layers.decoder import Decoder
from pdserve.models import files
from pdserve.models.checkpoint import Checkpoint
from pdserve.models.weights import Weights
from pdserve.parallel.place import Place

log = logging.getLogger(__name__)

INERT_FIELDS = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    dtype: str
    pool_dtype: str
    fingerprint: dict[str, str]


def load_model(
    folder: Path, config: dict[str, Any], dtype: str, pool_dtype: str, kernel_set: str, threads: int, place: Place
) -> Model:
    checkpoint = Checkpoint(folder)
    dtype = checkpoint.dtype if dtype == "auto" else dtype
    if pool_dtype == "auto":
        pool_dtype = "float32" if dtype == "float32" else "float16"
    weight_type = getattr(torch, dtype)
    kernels = choose_kernels(kernel_set, threads, weight_type, getattr(torch, pool_dtype))

    parameters, free = sum(checkpoint.sizes.values()), machine.available_memory()
    if parameters * weight_type.itemsize > free:
        needed = machine.size(parameters * weight_type.itemsize)
        raise StartupError(f"the weights need {needed} in {dtype}, but only {machine.size(free)} of memory is free")
    family = importlib.import_module(f"pdserve.models.{files.FAMILIES[config['model_type']]}")
    with _progress(parameters) as loaded:
        decoder = family.build(SimpleNamespace(**config), Weights(checkpoint, kernels, weight_type, place, loaded))

    settings = {
        f"config field {name}": json.dumps(value, sort_keys=True)
        for name, value in config.items()
        if name not in INERT_FIELDS
    }
    identity = {"weights": checkpoint.digest, "tokenizer": files.tokenizer_digest(folder)}
    return Model(decoder, dtype, pool_dtype, identity | settings)


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and a line for each quarter in a log."""
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("loading weights", total=total)
            yield lambda count: bar.advance(task, count)
        return
    done = 0

    def loaded(count: int) -> None:
        nonlocal done
        if (done + count) * 4 // total > done * 4 // total:
            log.info("loading weights: %d%%", (done + count) * 100 // total)
        done += count

    yield loaded
