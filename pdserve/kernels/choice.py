"""Picks a kernel set from --device and --attention-backend."""

import importlib.util
import logging

import torch

from pdserve.errors import StartupError, one_line
from pdserve.kernels.cpu import library
from pdserve.kernels.cpu.check import first_disagreement
from pdserve.kernels.cpu.kernels import CpuKernels
from pdserve.kernels.interface import Kernels
from pdserve.kernels.reference.kernels import ReferenceKernels

log = logging.getLogger(__name__)

KERNEL_SETS = {
    "cpu": ("cpu", "triton", "reference"),
    "cuda": ("flashinfer", "triton", "reference"),
    "npu": ("reference",),
}
"""For each type of device, the kernel sets that run on it."""


def choose_kernels(
    name: str, threads: int, dtype: torch.dtype, pool_dtype: torch.dtype, device: torch.device = Kernels.device
) -> Kernels:
    """The kernel set of this name, or with `auto` the fastest that is installed for the device."""
    if name not in ("auto", *KERNEL_SETS[device.type]):
        choices = " or ".join(KERNEL_SETS[device.type])
        raise StartupError(f"--attention-backend {name} does not run on --device {device.type}. Choose {choices}.")
    if name == "auto" and device.type == "cuda":
        name = "flashinfer" if importlib.util.find_spec("flashinfer") else "triton"
    if name in ("auto", "cpu") and device.type == "cpu":
        kernels = _cpp_kernels(threads, dtype, pool_dtype, required=name == "cpu")
        if kernels is not None:
            return kernels
    torch.set_num_threads(threads)
    if name in ("triton", "flashinfer"):
        return gpu_kernels(name, dtype, device)
    return ReferenceKernels(device=device)


def _cpp_kernels(threads: int, dtype: torch.dtype, pool_dtype: torch.dtype, *, required: bool) -> Kernels | None:
    """The C++ kernels for the processor's widest instruction set, if they load and pass the start-up check."""
    try:
        fastest = library.runnable_variants()[-1]
        kernels = CpuKernels(library.library_path(fastest), threads, dtype)
    except OSError as error:
        problem = f"the C++ kernels were not built or do not load ({error})"
    else:
        torch.set_num_threads(1)  # torch's own threads would spin on the kernels' cores, and slow the check
        wrong_kernel = first_disagreement(kernels, dtype, pool_dtype)
        if wrong_kernel is None:
            _warn_of_unbuilt_variant(fastest)
            return kernels
        problem = f"the {kernels.name} kernel `{wrong_kernel}` disagrees with the reference kernel"
    if required:
        raise StartupError(f"{problem}. Reinstall pdserve with a C++17 compiler.")
    log.warning(
        "%s. Using the plain torch kernels, which are slower and whose rounding depends on the batch. "
        "Reinstall pdserve with a C++17 compiler.",
        problem,
    )
    return None


def _warn_of_unbuilt_variant(in_use: str) -> None:
    """An old compiler fails on the newer instruction sets, and pip does not show that."""
    best = library.supported_variants()[-1]
    if not library.library_path(best).exists():
        log.warning(
            "the %s kernels suit this processor but were not built, so the slower %s kernels are used. "
            "Reinstall pdserve with a newer C++ compiler and binutils.",
            best,
            in_use,
        )


def gpu_kernels(name: str, dtype: torch.dtype, device: torch.device) -> Kernels:
    """The `triton` or `flashinfer` set. Those packages are optional, and so are imported only here."""
    try:
        from pdserve.kernels.cuda.common import INTERPRETED
        from pdserve.kernels.cuda.kernels import TritonKernels
        from pdserve.kernels.cuda.target import GpuTarget
    except ImportError as error:
        raise StartupError(f"the {name} kernels need Triton 3.6 or newer: {one_line(error)}") from error
    if bool(INTERPRETED) != (device.type == "cpu"):
        raise StartupError("the triton kernels need TRITON_INTERPRET=1 on --device cpu, and must not have it on a GPU")
    target = GpuTarget.from_device(device)
    if 0 < target.capability < 80:
        raise StartupError(f"the {name} kernels need an Ampere GPU or newer. Try --attention-backend reference.")
    if name == "triton":
        return TritonKernels(target, dtype)
    try:
        from pdserve.kernels.cuda.flashinfer import FlashInferKernels
    except (ImportError, OSError) as error:
        raise StartupError(
            f"FlashInfer does not load: {one_line(error)}. Install 'pdserve[cuda]', or use --attention-backend triton."
        ) from error
    return FlashInferKernels(target, dtype)
