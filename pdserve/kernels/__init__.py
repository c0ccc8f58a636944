"""Kernel sets behind one interface, and the choice between them."""

import logging

import torch

from pdserve.errors import StartupError
from pdserve.kernels.check import first_disagreement
from pdserve.kernels.cpu import library
from pdserve.kernels.cpu.kernels import CpuKernels
from pdserve.kernels.interface import Kernels
from pdserve.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)


def choose_kernels(name: str, threads: int, dtype: torch.dtype, pool_dtype: torch.dtype) -> Kernels:
    """`cpu`, `reference`, or with `auto` the first of those that works here."""
    if name != "reference":
        try:
            kernels = CpuKernels(library.built(library.runnable_forms()[-1]), threads)
        except OSError as error:
            problem = f"the C++ kernels were not built or do not load ({error})"
        else:
            torch.set_num_threads(1)  # torch's own threads would spin on the kernels' cores, and slow the check
            wrong = first_disagreement(kernels, dtype, pool_dtype)
            if wrong is None:
                return kernels
            problem = f"the {kernels.name} kernel `{wrong}` disagrees with its torch twin"
        if name == "cpu":
            raise StartupError(f"{problem}. Reinstall pdserve with a C++17 compiler.")
        log.warning(
            "%s. Using the plain torch kernels, which are slower and whose rounding depends on the batch. "
            "Reinstall pdserve with a C++17 compiler.",
            problem,
        )
    torch.set_num_threads(threads)
    return ReferenceKernels()
