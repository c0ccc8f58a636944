"""The kernel set that hands attention and sampling filters to FlashInfer, and activations to sgl-kernel.

Importing it is an ImportError without FlashInfer.
"""

from pdserve.kernels.cuda.flashinfer.kernels import FlashInferKernels

__all__ = ["FlashInferKernels"]
