"""Which kind of device a worker runs on, found without torch, and the settings that follow from it."""

import dataclasses
import importlib.metadata
import importlib.util
import logging
import os
from pathlib import Path
from typing import Any

from pdserve.config import Role, WorkerConfig, flag_name
from pdserve.errors import StartupError
from pdserve.system.topology import Topology, attention_replicas
from transfer_backends.cuda import device_count

log = logging.getLogger(__name__)

DIVIDED_BY_DP_ATTENTION = ("max_running_requests", "chunked_prefill_size", "max_mamba_cache_size")
MAX_RUNNING_REQUESTS = 4096  # of one replica


def resolve_config(role: Role, given: dict[str, Any]) -> WorkerConfig:
    """Chooses the device, and makes a checked config of the flags. One that is None takes the device's default."""
    config = config_for_device(role, _choose_device(given["device"], given["attention_backend"]), given)
    if config.device == "cpu":  # scripts give it everywhere, and no worker should take that share of a host's memory
        config = dataclasses.replace(config, mem_fraction_static=None)
    _check_fits_device(config)
    return config


def config_for_device(role: Role, device: str, given: dict[str, Any]) -> WorkerConfig:
    """The config that the flags would make on this kind of device, which need not be here."""
    settings = {name: value for name, value in given.items() if value is not None}
    settings["device"] = device
    if device == "cuda":
        for field in dataclasses.fields(WorkerConfig):
            if field.metadata.get("on_gpu") is not None:
                settings.setdefault(field.name, field.metadata["on_gpu"])
    config = WorkerConfig(role, **settings)
    if config.dp_size == 1:  # as in SGLang. One replica has nobody to share experts with.
        config = dataclasses.replace(config, enable_dp_attention=False)
    return _for_each_replica(config, given)


def _for_each_replica(config: WorkerConfig, given: dict[str, Any]) -> WorkerConfig:
    """A config holds one replica's limits. As in SGLang, DP attention divides those that flags give among them."""
    replicas = attention_replicas(config)
    per_replica: dict[str, Any] = {}
    for name in DIVIDED_BY_DP_ATTENTION:
        if (total := given.get(name)) is None:
            continue
        if total < replicas:
            raise StartupError(
                f"with --enable-dp-attention, the {replicas} replicas divide {flag_name(name)} {total}, "
                f"which leaves each with none. Raise it to {replicas} or more."
            )
        per_replica[name] = total // replicas
    config = dataclasses.replace(config, **per_replica)
    if config.max_running_requests > MAX_RUNNING_REQUESTS:
        raise StartupError(
            f"a replica runs at most {MAX_RUNNING_REQUESTS} requests. "
            f"Lower --max-running-requests to {MAX_RUNNING_REQUESTS * replicas} or less."
        )
    return config


def count_devices(device: str) -> int:
    """The number of GPUs or NPUs that this process can see. For "cpu" it is 0."""
    if device != "npu":
        return device_count() if device == "cuda" else 0
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    return len(visible.split(",")) if visible else len(list(Path("/dev").glob("davinci[0-9]*")))


def _choose_device(device: str, kernel_set: str) -> str:
    """Resolves --device auto, and refuses a device that cannot be used."""
    if device == "npu" and importlib.util.find_spec("torch_npu") is None:
        raise StartupError("--device npu needs torch_npu, in the version that goes with this torch and with CANN")
    if device in ("cpu", "npu"):
        return device
    if device == "auto" and (kernel_set == "cpu" or not device_count()):
        return "cpu"
    if not device_count():
        raise StartupError(
            "--device cuda finds no GPU. See what nvidia-smi lists, and what CUDA_VISIBLE_DEVICES hides."
        )
    if not _torch_has_cuda():
        problem = f"torch {importlib.metadata.version('torch')} was built without CUDA"
        if device == "cuda":
            raise StartupError(f"{problem}. Install a CUDA build of it.")
        log.warning("there is a GPU, but %s. Running on the CPU.", problem)
        return "cpu"
    return "cuda"


def _torch_has_cuda() -> bool:
    package = importlib.util.find_spec("torch")
    folders = package.submodule_search_locations if package else None
    return any(Path(folder, "lib/libtorch_cuda.so").exists() for folder in folders or ())


def _check_fits_device(config: WorkerConfig) -> None:
    if config.device != "cpu" and config.pool_memory_fraction is not None:
        raise StartupError(
            f"--pool-memory-fraction does not apply to --device {config.device}. Use --mem-fraction-static."
        )
    ranks = Topology.from_config(config).ranks_per_node
    if config.device == "cuda" and config.base_gpu_id + ranks > device_count():
        raise StartupError(
            f"this node's {ranks} rank{'s' if ranks > 1 else ''} from --base-gpu-id {config.base_gpu_id} would need "
            f"{config.base_gpu_id + ranks} GPUs, and {device_count()} can be seen"
        )
