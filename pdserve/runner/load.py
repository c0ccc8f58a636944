"""Loads a rank's share of the model, and describes it to the leader."""

import importlib
import logging
from pathlib import Path
from typing import Any

import torch

from pdserve.config import WorkerConfig
from pdserve.errors import StartupError, one_line
from pdserve.models.loading.loader import LoadedModel, load_model
from pdserve.parallel import distributed
from pdserve.parallel.parallel_state import ParallelState
from pdserve.parallel.topology import Topology
from pdserve.runner.commands import ShardInfo
from pdserve.runner.kernel_check import check_gpu_kernels
from pdserve.runner.memory_profile import pool_budget
from pdserve.system import machine

log = logging.getLogger(__name__)


def set_device(config: WorkerConfig, rank: int) -> torch.device:
    """Make this rank's device the calling thread's."""
    if config.device == "cpu":
        return torch.device("cpu")
    try:
        if config.device == "npu":
            importlib.import_module("torch_npu")
        device = torch.device(config.device, config.base_gpu_id + rank % Topology.from_config(config).ranks_per_node)
        torch.get_device_module(device).set_device(device)
    except (ImportError, RuntimeError) as error:
        raise StartupError(f"rank {rank} cannot use its {config.device} device: {one_line(error)}") from error
    return device


def load_shard(
    config: WorkerConfig, folder: Path, model_config: dict[str, Any], place: ParallelState, device: torch.device
) -> tuple[LoadedModel, ShardInfo]:
    neighbours = Topology.from_config(config).ranks_per_node
    threads = config.threads or max(1, machine.default_threads() // neighbours)
    if threads * neighbours > (cpus := sum(map(len, machine.physical_cores()))):
        wanted = f"--threads {threads}" if neighbours == 1 else f"a total of {threads * neighbours} compute threads"
        log.warning("%s is more than the %d that this worker can run at once, which is slow", wanted, cpus)
    settings = (config.dtype, config.kv_cache_dtype, config.attention_backend, threads)
    model = load_model(folder, model_config, *settings, place, device, dummy=config.load_format == "dummy")
    check_gpu_kernels(config, model)
    distributed.barrier()
    decoder = model.decoder
    free = (
        machine.available_memory() // neighbours
        if device.type == "cpu"
        else pool_budget(config, decoder, model.pool_dtype)
    )
    return model, ShardInfo(
        state_specs=decoder.state_specs(),
        first_layer=min(decoder.layers),
        digests=model.digests,
        fingerprint=model.fingerprint,
        dtype=model.dtype,
        pool_dtype=model.pool_dtype,
        vocab_size=decoder.vocab_size,
        max_positions=decoder.max_positions,
        kernels=decoder.kernels.name,
        threads=threads,
        supports_cuda_graphs=decoder.kernels.supports_cuda_graphs,
        free_bytes=free,
        weight_bytes=model.nbytes,
        hardware=machine.processor_name()
        if device.type == "cpu"
        else torch.get_device_module(device).get_device_name(device),
    )
