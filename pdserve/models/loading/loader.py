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

from pdserve.errors import StartupError
from pdserve.kernels import choose_kernels
from pdserve.kernels.interface import Kernels
from pdserve.kernels.reference import ReferenceKernels
from pdserve.layers.decoder import Decoder
from pdserve.models.builders.weights import WeightLoader
from pdserve.models.loading import files, size_estimate
from pdserve.models.loading.checkpoint import Checkpoint
from pdserve.models.loading.dummy import DummyCheckpoint
from pdserve.models.loading.range_checks import check_pool_range
from pdserve.parallel.parallel_state import ParallelState
from pdserve.system import machine

log = logging.getLogger(__name__)

INERT_FIELDS = {"_name_or_path", "architectures", "auto_map", "dtype", "transformers_version", "use_cache"}


@dataclass(frozen=True)
class LoadedModel:
    decoder: Decoder
    dtype: str
    pool_dtype: str
    fingerprint: dict[str, str]  # all but the weights
    digests: dict[str, int]  # this rank's, for `weights_digest`
    nbytes: int  # of this rank's weights


def load_model(
    folder: Path,
    config: dict[str, Any],
    dtype: str,
    pool_dtype: str,
    kernel_set: str,
    threads: int,
    place: ParallelState,
    device: torch.device = Kernels.device,
    *,
    dummy: bool = False,
) -> LoadedModel:
    checkpoint = DummyCheckpoint(device) if dummy else Checkpoint(folder)
    dtype = checkpoint.dtype if dtype == "auto" else dtype
    weight_type, pool_dtype = getattr(torch, dtype), pool_type(dtype, pool_dtype)
    kernels = choose_kernels(kernel_set, threads, weight_type, getattr(torch, pool_dtype), device)

    if checkpoint.format:
        log.info("widening %s weights to %s; activations are not quantized", checkpoint.format.name, dtype)
    if isinstance(checkpoint, DummyCheckpoint):
        log.warning("the weights are random, so answers are meaningless")
        total = _dummy_parameters(config, place)
    else:
        total = size_estimate.estimate_parameters(checkpoint.sizes, config, place)
    with _loading(total, dtype, device) as loaded:
        decoder = build_decoder(config, WeightLoader(checkpoint, kernels, weight_type, place, loaded))
    if not dummy:
        check_pool_range(decoder, getattr(torch, pool_dtype))

    settings = {
        f"config field {name}": json.dumps(value, sort_keys=True)
        for name, value in config.items()
        if name not in INERT_FIELDS
    }
    return LoadedModel(decoder, dtype, pool_dtype, settings, checkpoint.digests, total * weight_type.itemsize)


def pool_type(dtype: str, asked: str) -> str:
    """The pool's type, from that of the weights and the value of --kv-cache-dtype."""
    return {"auto": dtype, "fp8": "float8_e4m3fn"}.get(asked, asked)


def build_decoder(config: dict[str, Any], weights: WeightLoader) -> Decoder:
    family = importlib.import_module(f"pdserve.models.{files.FAMILIES[config['model_type']]}")
    decoder: Decoder = family.build(SimpleNamespace(**config), weights)
    return decoder


def _dummy_parameters(config: dict[str, Any], place: ParallelState) -> int:
    counts: list[int] = []
    nowhere = torch.device("meta")
    build_decoder(
        config,
        WeightLoader(DummyCheckpoint(nowhere), ReferenceKernels(device=nowhere), torch.bfloat16, place, counts.append),
    )
    return sum(counts)


def _free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return machine.available_memory()
    gpu = torch.get_device_module(device)
    return int(gpu.mem_get_info(device)[0] + gpu.memory_reserved(device) - gpu.memory_allocated(device))


@contextmanager
def _loading(total: int, dtype: str, device: torch.device) -> Iterator[Callable[[int], None]]:
    """Counts parameters. Room for the rest is checked all along, since other ranks load into the same memory."""
    done, percent, size = 0, 0, getattr(torch, dtype).itemsize

    def check_room() -> None:
        if (needed := (total - done) * size) > (free := _free_bytes(device)):
            raise StartupError(
                f"the weights need {machine.format_bytes(needed)}{' more' * bool(done)} in {dtype}, "
                f"but only {machine.format_bytes(free)} of memory is free" + f" on {device}" * (device.type != "cpu")
            )

    def loaded(count: int) -> None:
        nonlocal done, percent
        done += count
        if (reached := min(99, done * 100 // max(1, total))) > percent:
            check_room()
            show(percent := reached)

    check_room()
    with _progress() as show:
        yield loaded
        show(100)


@contextmanager
def _progress() -> Iterator[Callable[[int], None]]:
    """Shows percentages: as a bar on a terminal, and as a line for each quarter in a log."""
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("loading weights", total=100)
            yield lambda percent: bar.update(task, completed=percent)
        return
    quarters = {0}

    def show(percent: int) -> None:
        if percent // 25 not in quarters:
            quarters.add(percent // 25)
            log.info("loading weights: %d%%", percent)

    yield show
