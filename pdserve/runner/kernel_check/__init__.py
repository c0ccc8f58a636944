"""The start-up check of the GPU kernels: each one that this rank's model uses, against its reference kernel.

The model runs one forward pass on a stand-in kernel set, whose methods are the checks. The first time that a kernel is
called with some shapes and types, its check runs the real kernel and the reference on random inputs of those shapes.
Layers that repeat a shape cost nothing, and no rank waits for another.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pdserve.config import WorkerConfig
from pdserve.kernels.choice import gpu_kernels
from pdserve.layers.model import Model
from pdserve.models.loader import LoadedModel
from pdserve.runner.kernel_check.batches import CheckSizes, make_step, sizes_for
from pdserve.runner.kernel_check.checker import KernelChecker
from pdserve.runner.kernel_check.dense import KernelChecks
from pdserve.runner.kernel_check.sampling import SamplingCheck
from pdserve.runner.kernel_check.transfer import TransferChecks
from pdserve.state.layout import StateLayout, components_of
from pdserve.state.pool import StatePool

log = logging.getLogger(__name__)

GPU_KERNEL_SETS = ("triton", "flashinfer")


def check_gpu_kernels(config: WorkerConfig, model: LoadedModel, sizes: CheckSizes | None = None) -> dict[str, float]:
    """Raises a StartupError that names the first kernel that fails or disagrees with its reference.

    Returns each checked kernel's largest error, as a fraction of its tolerance.
    """
    decoder = model.decoder
    kernels = model.decoder.kernels
    has_gpu_kernels = kernels.name in GPU_KERNEL_SETS
    if not has_gpu_kernels and kernels.device.type != "cuda":
        return {}
    began = time.monotonic()
    tp_group = decoder.parallel.tp_group
    layout = StateLayout(
        components_of(decoder.state_specs()), model.pool_dtype, config.page_size, (1, 1, 1), tp_group.size
    )
    pool = StatePool(layout, tp_group.rank, device=torch.device("meta"))  # the checks need only its shapes and types
    sizes = sizes or sizes_for(kernels.device, layout.window, config.chunked_prefill_size)
    dtype = getattr(torch, model.dtype)
    pool_dtype = getattr(torch, model.pool_dtype)
    if has_gpu_kernels:  # FlashInfer keeps plans and buffers for the batches that it has seen, so take a second copy
        kernels = gpu_kernels(kernels.name, dtype, kernels.device)
    checker = KernelChecker(kernels, dtype, pool_dtype, config.page_size, sizes)
    with _full_float32_precision():
        if has_gpu_kernels:
            _check_model(checker, decoder, pool)
        if config.role != "colocated":  # a GPU pool is moved by Triton kernels, whatever the kernel set
            TransferChecks(checker).check_all(pool)
    if checker.errors:
        seconds = time.monotonic() - began
        log.info("%d GPU kernels agree with their references (checked in %.1f s)", len(checker.errors), seconds)
    return checker.errors


def _check_model(checker: KernelChecker, decoder: Model, pool: StatePool) -> None:
    """Checks every kernel that a forward pass calls, and sampling."""
    if not decoder.uses_only_kernels:  # its own torch operations need real tensors
        checker.result_device = checker.device
    checks = KernelChecks(checker)
    one_token = make_step([(1, 1)], checker.page_size, 1, checker.device).batch
    for rope in decoder.ropes():  # RoPE calls the kernel set that it was built with, and so not the stand-in
        checks.rope_cos_sin(one_token.positions, rope.inv_freq, rope.scale)
    decoder.with_kernels(checks).forward(pool, one_token, None)
    if decoder.computes_logits and decoder.parallel.tp_group.rank == 0:
        SamplingCheck(checker).sample(decoder.vocab_size)


@contextmanager
def _full_float32_precision() -> Iterator[None]:
    """Some container images turn TF32 on, which would make the reference less exact than what it checks."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
