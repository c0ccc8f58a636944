"""Which transfer backends, devices and kernels work on this machine. Each is tried, not just looked for."""

import importlib.util
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pdserve.config import WorkerConfig
from pdserve.doctor.report import ReportLine
from pdserve.errors import StartupError
from pdserve.handover.data import backend_choice
from pdserve.kernels.choice import choose_kernels
from pdserve.kernels.cpu import library
from pdserve.kernels.cpu.check import first_disagreement
from pdserve.kernels.cpu.kernels import CpuKernels
from pdserve.system import machine
from transfer_backends import Options, TransferError, ascend, conformance, cuda, load, names
from transfer_backends.engines import rdma

REBUILD = "Reinstall pdserve with a C++17 compiler"


def check_backends(config: WorkerConfig) -> Iterator[ReportLine]:
    """A line for the backend that the flags name, or for every installed one."""
    for name in names() if config.transfer_backend == "auto" else [config.transfer_backend]:
        try:
            yield ReportLine(name, True, _try_backend(name, config))
        except (TransferError, conformance.ConformanceError) as error:
            yield ReportLine(name, False, str(error))


def _try_backend(name: str, config: WorkerConfig) -> str:
    """Move bytes between two processes with a backend, and describe how that went. Raises if it cannot."""
    backend = load(name)
    asked = backend_choice.backend_options(config)
    settings = {"protocol": asked.protocol, "ib_device": asked.ib_device, "ib_traffic_class": asked.ib_traffic_class}
    if config.transfer_backend == "auto" and "rdma" not in backend.protocols:  # the flags are meant for the others
        settings = {"protocol": asked.protocol if asked.protocol in backend.protocols else None}
    how = backend.check(Options(**settings))  # type: ignore[arg-type]
    if not backend.moves_bytes:
        return "moves nothing, to measure one role alone"
    summary = "moved bytes between two processes" if how == "ready" else f"moved bytes between two processes ({how})"
    _move_bytes(name, None, settings)
    if {"cpu", "cuda"} <= set(backend.devices) and cuda.device_count():
        try:
            _move_bytes(name, ("cuda:0", "cuda:0"), settings)
        except TransferError as error:
            return f"{summary} in host memory, but not in GPU memory: {error}"
        return f"{summary}, in host memory and in GPU memory"
    return summary


def _move_bytes(name: str, devices: tuple[str, str] | None, settings: dict[str, Any]) -> None:
    try:
        with _silenced_stderr():
            conformance.run(conformance.CHECKS[0], name, devices, **settings)
    except (TransferError, conformance.ConformanceError) as error:
        command = ["python -m transfer_backends.conformance", name, *(["--devices", *devices] if devices else [])]
        raise TransferError(f"{error}. `{' '.join(command)}` shows its log") from error


@contextmanager
def _silenced_stderr() -> Iterator[None]:
    """Send descriptor 2 nowhere, since Mooncake and NIXL write to it even when all is well."""
    saved = os.dup(sys.stderr.fileno())
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, sys.stderr.fileno())
    try:
        yield
    finally:
        os.dup2(saved, sys.stderr.fileno())
        os.close(saved)
        os.close(nowhere)


def check_devices() -> Iterator[ReportLine]:
    """A line for the CPU, for each GPU, for Ascend NPUs and for each RDMA device."""
    free = machine.format_bytes(machine.available_memory())
    yield ReportLine("cpu", True, f"{platform.machine()}, {machine.default_threads()} cores, {free} of memory free")
    yield from _check_gpus()
    yield _check_npu()
    yield from _check_rdma()


def _check_gpus() -> Iterator[ReportLine]:
    if torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            memory = machine.format_bytes(gpu.total_memory)
            yield ReportLine(f"cuda:{index}", True, f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}")
    elif cuda.device_count():  # the driver sees a GPU that torch does not
        build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        cause = f"torch {torch.__version__}, built {build}, cannot use this machine's GPU"
        yield ReportLine("cuda", False, f"{cause}. Install a build for its driver")
    else:
        yield ReportLine("cuda", False, "no NVIDIA GPU, or no driver")


def _check_npu() -> ReportLine:
    has_library = importlib.util.find_spec("torch_npu") is not None
    has_driver = ascend.DRIVER.exists()
    library_status = "installed" if has_library else "not installed"
    driver_status = "there" if has_driver else "missing"
    detail = f"torch_npu is {library_status}, and {ascend.DRIVER} is {driver_status}"
    return ReportLine("npu", has_library and has_driver, detail)


def _check_rdma() -> Iterator[ReportLine]:
    nics = rdma.devices()
    if not nics:
        detail = "no device in /sys/class/infiniband. It needs an RDMA NIC, its driver and rdma-core"
        yield ReportLine("rdma", False, detail)
    max_locked_bytes, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    limit = ""
    if max_locked_bytes != resource.RLIM_INFINITY:
        limit = f"; `ulimit -l` lets it register only {machine.format_bytes(max_locked_bytes)}"
    for nic in nics:
        detail = nic.problem or f"RDMA, port {nic.port}, NUMA node {nic.node}{limit}"
        yield ReportLine(nic.name, not nic.problem, detail)


def check_kernels() -> Iterator[ReportLine]:
    """A line for each instruction set of the CPU kernels, and for each other kernel set."""
    try:
        runnable = library.runnable_variants()
    except OSError as error:
        yield ReportLine("cpu", False, f"the C++ kernels were not built or do not load ({error}). {REBUILD}")
    else:
        for variant in library.ISA_VARIANTS:
            yield _try_cpu_variant(variant, runnable)
    for name in ("triton", "flashinfer"):
        yield _try_on_gpu(name)
    yield ReportLine("reference", True, f"plain torch {torch.__version__}")


def _try_on_gpu(name: str) -> ReportLine:
    if not torch.cuda.is_available():
        return ReportLine(name, False, "it needs an NVIDIA GPU, and a CUDA build of torch")
    try:
        kernels = choose_kernels(name, 1, torch.bfloat16, torch.bfloat16, torch.device("cuda", 0))
    except StartupError as error:
        return ReportLine(name, False, str(error))
    # One row of logits whose largest is token 5, sampled with a top-k of 1.
    token = kernels.sample(torch.eye(8, device=kernels.device)[5:6], torch.tensor([[1, 1, 1, 0, 0.5]]).double())
    if token.item() != 5:
        return ReportLine(name, False, "its sampler is wrong on cuda:0. `make gpu-check` shows what else is")
    return ReportLine(name, True, "compiled and ran a kernel on cuda:0; `make gpu-check` tries them all")


def _try_cpu_variant(variant: str, runnable: list[str]) -> ReportLine:
    """Compare the CPU kernels for one instruction set with the reference kernels. `runnable` has the best last."""
    if variant not in runnable:
        return ReportLine(variant, False, "it is not for this processor, or the compiler could not build it")
    try:
        kernels = CpuKernels(library.library_path(variant), 1, torch.bfloat16)
        wrong_kernel = first_disagreement(kernels, torch.bfloat16, torch.bfloat16)
    except OSError as error:
        return ReportLine(variant, False, f"it does not load ({error}). {REBUILD}")
    if wrong_kernel is not None:
        return ReportLine(variant, False, f"`{wrong_kernel}` disagrees with its reference kernel. {REBUILD}")
    if variant == runnable[-1]:
        return ReportLine(variant, True, "agrees with the reference kernels, and is the one that workers use")
    return ReportLine(variant, True, "agrees with the reference kernels")
