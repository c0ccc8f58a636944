"""Which backends, devices and kernels work here. Each is tried, not just looked for."""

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
from pdserve.kernels import choose_kernels
from pdserve.kernels.cpu import library
from pdserve.kernels.cpu.check import first_disagreement
from pdserve.kernels.cpu.kernels import CpuKernels
from pdserve.system import machine
from transfer_backends import Options, TransferError, ascend, conformance, cuda, load, names, rdma

REBUILD = "Reinstall pdserve with a C++17 compiler"


def check_backends(config: WorkerConfig) -> Iterator[ReportLine]:
    for name in names() if config.transfer_backend == "auto" else [config.transfer_backend]:
        try:
            yield ReportLine(name, True, _try_backend(name, config))
        except (TransferError, conformance.ConformanceError) as error:
            yield ReportLine(name, False, str(error))


def _try_backend(name: str, config: WorkerConfig) -> str:
    backend, asked = load(name), backend_choice.backend_options(config)
    settings = {"protocol": asked.protocol, "ib_device": asked.ib_device, "ib_traffic_class": asked.ib_traffic_class}
    if config.transfer_backend == "auto" and "rdma" not in backend.protocols:  # the flags are meant for the others
        settings = {"protocol": asked.protocol if asked.protocol in backend.protocols else None}
    how = backend.check(Options(**settings))  # type: ignore[arg-type]
    if not backend.moves_bytes:
        return "moves nothing, to measure one role alone"
    said = "moved bytes between two processes" + f" ({how})" * (how != "ready")
    _move_bytes(name, None, settings)
    if {"cpu", "cuda"} <= set(backend.devices) and cuda.device_count():
        try:
            _move_bytes(name, ("cuda:0", "cuda:0"), settings)
        except TransferError as error:
            return f"{said} in host memory, but not in GPU memory: {error}"
        return f"{said}, in host memory and in GPU memory"
    return said


def _move_bytes(name: str, devices: tuple[str, str] | None, settings: dict[str, Any]) -> None:
    try:
        with _quiet():
            conformance.run(conformance.CHECKS[0], name, devices, **settings)
    except (TransferError, conformance.ConformanceError) as error:
        command = ["python -m transfer_backends.conformance", name, *(["--devices", *devices] if devices else [])]
        raise TransferError(f"{error}. `{' '.join(command)}` shows its log") from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Engines write to descriptor 2 even when all is well."""
    kept, nowhere = os.dup(sys.stderr.fileno()), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, sys.stderr.fileno())
    try:
        yield
    finally:
        os.dup2(kept, sys.stderr.fileno())
        os.close(kept)
        os.close(nowhere)


def check_devices() -> Iterator[ReportLine]:
    free = machine.format_bytes(machine.available_memory())
    yield ReportLine("cpu", True, f"{platform.machine()}, {machine.default_threads()} cores, {free} of memory free")
    if torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            yield ReportLine(
                f"cuda:{index}",
                True,
                f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {machine.format_bytes(gpu.total_memory)}",
            )
    else:
        build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        cause = (
            f"torch {torch.__version__}, built {build}, cannot use this machine's GPU. Install a build for its driver"
        )
        yield ReportLine("cuda", False, cause if cuda.device_count() else "no NVIDIA GPU, or no driver")
    npu = importlib.util.find_spec("torch_npu") is not None
    driver = f"{ascend.DRIVER} is {'there' if ascend.DRIVER.exists() else 'missing'}"
    yield ReportLine(
        "npu", npu and ascend.DRIVER.exists(), f"torch_npu is {'' if npu else 'not '}installed, and {driver}"
    )
    found, locked = rdma.devices(), resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    limit = (
        ""
        if locked == resource.RLIM_INFINITY
        else f"; `ulimit -l` lets it register only {machine.format_bytes(locked)}"
    )
    for nic in found:
        yield ReportLine(
            nic.name, not nic.problem, nic.problem or f"RDMA, port {nic.port}, NUMA node {nic.node}{limit}"
        )
    if not found:
        yield ReportLine(
            "rdma", False, "no device in /sys/class/infiniband. It needs an RDMA NIC, its driver and rdma-core"
        )


def check_kernels() -> Iterator[ReportLine]:
    try:
        runnable = library.runnable_variants()
    except OSError as error:
        yield ReportLine("cpu", False, f"the C++ kernels were not built or do not load ({error}). {REBUILD}")
    else:
        for form in library.ISA_VARIANTS:
            yield _try_form(form, runnable)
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
    token = kernels.sample(torch.eye(8, device=kernels.device)[5:6], torch.tensor([[1, 1, 1, 0, 0.5]]).double())
    if token.item() != 5:
        return ReportLine(name, False, "its sampler is wrong on cuda:0. `make gpu-check` shows what else is")
    return ReportLine(name, True, "compiled and ran a kernel on cuda:0; `make gpu-check` tries them all")


def _try_form(form: str, runnable: list[str]) -> ReportLine:
    if form not in runnable:
        return ReportLine(form, False, "it is not for this processor, or the compiler could not build it")
    try:
        wrong = first_disagreement(
            CpuKernels(library.library_path(form), 1, torch.bfloat16), torch.bfloat16, torch.bfloat16
        )
    except OSError as error:
        return ReportLine(form, False, f"it does not load ({error}). {REBUILD}")
    if wrong is not None:
        return ReportLine(form, False, f"`{wrong}` disagrees with its torch twin. {REBUILD}")
    return ReportLine(
        form, True, "agrees with the torch twins" + ", and is the one that workers use" * (form == runnable[-1])
    )
