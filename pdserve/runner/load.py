"""Loads a rank's shard of the model, and describes it to the leader."""

import importlib
import logging
from pathlib import Path
from typing import Any

import torch

from pdserve.config import WorkerConfig
from pdserve.errors import StartupError, one_line
from pdserve.ipc.messages import DraftFiles
from pdserve.layers.model import Model, find_parts
from pdserve.layers.moe import MoE
from pdserve.models.loader import LoadedModel, load_model
from pdserve.parallel import distributed
from pdserve.parallel.parallel_state import ParallelState
from pdserve.runner.commands import ShardInfo
from pdserve.runner.drafting.load import LoadedDrafter, load_drafter, with_features
from pdserve.runner.kernel_check import check_gpu_kernels
from pdserve.runner.memory_profile import pool_budget
from pdserve.system import machine
from pdserve.system.topology import Topology

log = logging.getLogger(__name__)


def set_device(config: WorkerConfig, rank: int) -> torch.device:
    """Makes this rank's device the calling thread's current one, and returns it."""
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
    config: WorkerConfig,
    folder: Path,
    model_config: dict[str, Any],
    draft_files: DraftFiles | None,
    parallel: ParallelState,
    device: torch.device,
) -> tuple[LoadedModel, LoadedDrafter | None, ShardInfo]:
    """Loads this rank's weights, checks its kernels, and measures the memory that is left for its pool."""
    ranks_per_node = Topology.from_config(config).ranks_per_node
    threads = _compute_threads(config, ranks_per_node)
    model = load_model(
        folder,
        model_config,
        config.dtype,
        config.kv_cache_dtype,
        config.attention_backend,
        threads,
        parallel,
        device,
        dummy=config.load_format == "dummy",
        quantization=config.quantization,
        model_impl=config.model_impl,
    )
    drafter = None
    if draft_files is not None:
        model = with_features(config, draft_files, model, model_config)
        drafter = load_drafter(config, draft_files, model, folder, model_config)
    check_gpu_kernels(config, model)
    if drafter is not None and isinstance(drafter.model, LoadedModel):
        check_gpu_kernels(config, drafter.model)
    distributed.barrier()  # free memory is measured once every rank has loaded

    decoder = model.decoder
    if device.type == "cpu":
        free_bytes = machine.available_memory() // ranks_per_node
        hardware = machine.processor_name()
    else:
        free_bytes = pool_budget(config, decoder, model.pool_dtype, drafter)
        hardware = torch.get_device_module(device).get_device_name(device)
    return (
        model,
        drafter,
        ShardInfo(
            state_specs=decoder.state_specs(),
            first_layer=decoder.local_layers.start,
            digests=model.digests,
            fingerprint=model.fingerprint,
            dtype=model.dtype,
            pool_dtype=model.pool_dtype,
            vocab_size=decoder.vocab_size,
            max_positions=decoder.max_positions,
            kernels=decoder.kernels.name,
            threads=threads,
            supports_cuda_graphs=decoder.kernels.supports_cuda_graphs and decoder.uses_only_kernels,
            free_bytes=free_bytes,
            weight_bytes=model.nbytes + (0 if drafter is None else drafter.model.nbytes),
            hardware=hardware,
            quantization=model.quantization,
            drafter=None if drafter is None else drafter.info,
            is_dense_transformer=_is_dense_transformer(decoder),
        ),
    )


def _is_dense_transformer(decoder: Model) -> bool:
    if not decoder.uses_only_kernels or any(spec.recurrent for spec, _ in decoder.state_specs()):
        return False
    return not any(find_parts(decoder.weights.layers, MoE))


def _compute_threads(config: WorkerConfig, ranks_per_node: int) -> int:
    """--threads, or by default this rank's part of the node's cores. It warns if they outnumber the CPUs."""
    threads = config.threads or max(1, machine.default_threads() // ranks_per_node)
    total = threads * ranks_per_node
    num_cpus = sum(map(len, machine.physical_cores()))
    if total > num_cpus:
        wanted = f"--threads {threads}" if ranks_per_node == 1 else f"a total of {total} compute threads"
        log.warning("%s is more than the %d that this worker can run at once, which is slow", wanted, num_cpus)
    return threads
