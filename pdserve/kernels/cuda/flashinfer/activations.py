"""Gated activations by sgl-kernel, if it is installed.

Its norms want weights and a residual stream in 16 bits, and its expert gates order their choices otherwise than ours.
"""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from pdserve.errors import StartupError, one_line
from pdserve.kernels.cuda.linear import epilogue
from pdserve.kernels.cuda.target import GpuTarget
from pdserve.kernels.weights import Activation, PackedWeight

log = logging.getLogger(__name__)


class FusedActivations:
    """sgl-kernel's activations, each of which is first compared with the Triton kernel."""

    def __init__(self, target: GpuTarget, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._kernels = {} if dtype is torch.float32 else _load()
        sums = (3 * torch.randn(3, 2 * 72, generator=torch.Generator().manual_seed(0))).to(target.device, dtype)
        for activation, kernel in self._kernels.items():
            ours = epilogue(target, sums, PackedWeight(sums, None, 0, 72, activation), None, dtype)
            try:
                if torch.allclose(kernel(sums).float(), ours.float(), rtol=2e-2, atol=2e-2):
                    continue
                problem = "disagrees with the Triton kernel"
            except RuntimeError as error:
                problem = f"does not run ({one_line(error)})"
            raise StartupError(
                f"sgl-kernel's {activation.name} {problem}. Install the sglang-kernel release that was built for "
                "this torch and CUDA, or uninstall it."
            )

    def find(
        self, product: Tensor, packed: PackedWeight, residual: Tensor | None, out_dtype: torch.dtype
    ) -> Callable[[Tensor], Tensor] | None:
        """The kernel, if all that is left to do with this product is an activation that has one."""
        plain = packed.scale is None and packed.bias is None and residual is None
        fits = packed.out_features % 8 == 0 and product.dtype is out_dtype is self._dtype  # 16-byte loads
        return self._kernels.get(packed.activation) if plain and fits else None


def _load() -> dict[Activation, Callable[[Tensor], Tensor]]:
    try:
        from sgl_kernel.elementwise import gelu_tanh_and_mul, silu_and_mul
    except (ImportError, OSError) as error:
        log.info("sgl-kernel is absent or does not load (%s). Using the Triton kernels there.", one_line(error))
        return {}
    return {Activation.SWIGLU: silu_and_mul, Activation.GEGLU_TANH: gelu_tanh_and_mul}
