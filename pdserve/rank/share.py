"""Loads a rank's share of the model, and describes it to the leader."""

import importlib
import logging
from pathlib import Path
from typing import Any

import torch

from pdserve import machine
from pdserve.config import WorkerConfig
from pdserve.errors import StartupError, one_line
from pdserve.models.loader import Model, load_model
from pdserve.parallel import world
from pdserve.parallel.place import Place
from pdserve.parallel.shape import Shape
from pdserve.rank.budget import pool_budget
from pdserve.rank.kernel_check import check_gpu_kernels
from pdserve.rank.orders import Loaded

log = logging.getLogger(__name__)


def enter_device(config: WorkerConfig, rank: int) -> torch.device:
    """Make this rank's device the calling thread's."""
    if config.device == "cpu":
        return torch.device("cpu")
    try:
        if config.device == "npu":
            importlib.import_module("torch_npu")
        device = torch.device(config.device, config.base_gpu_id + rank % Shape.of(config).per_node)
        torch.get_device_module(device).set_device(device)
    except (ImportError, RuntimeError) as error:
        raise StartupError(f"rank {rank} cannot use its {config.device} device: {one_line(error)}") from error
    return device


def load_share(
    config: WorkerConfig, folder: Path, model_config: dict[str, Any], place: Place, device: torch.device
) -> tuple[Model, Loaded]:
    neighbours = Shape.of(config).per_node
    threads = config.threads or max(1, machine.default_threads() // neighbours)
    if threads * neighbours > (cpus := sum(map(len, machine.cores()))):
        wanted = f"--threads {threads}" if neighbours == 1 else f"a total of {threads * neighbours} compute threads"
        log.warning("%s is more than the %d that this worker can run at once, which is slow", wanted, cpus)
    settings = (config.dtype, config.kv_cache_dtype, config.attention_backend, threads)
    model = load_model(folder, model_config, *settings, place, device, dummy=config.load_format == "dummy")
    check_gpu_kernels(config, model)
    world.wait_for_all()
    decoder = model.decoder
    free = (
        machine.available_memory() // neighbours
        if device.type == "cpu"
        else pool_budget(config, decoder, model.pool_dtype)
    )
    return model, Loaded(
        kept=decoder.kept(),
        first_layer=min(decoder.layers),
        digests=model.digests,
        fingerprint=model.fingerprint,
        dtype=model.dtype,
        pool_dtype=model.pool_dtype,
        vocab=decoder.vocab,
        max_positions=decoder.max_positions,
        kernels=decoder.kernels.name,
        threads=threads,
        pads=decoder.kernels.pads,
        free_bytes=free,
        weight_bytes=model.nbytes,
        hardware=machine.processor()
        if device.type == "cpu"
        else torch.get_device_module(device).get_device_name(device),
    )
