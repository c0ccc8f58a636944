"""Makes any model a quantized one for the GPU kernels, in every matrix: also its embedding, router and MLA's stacks."""

from functools import cache

from pdserve.kernels.cuda.kernels import TritonKernels
from pdserve.kernels.cuda.target import GpuTarget
from tests.support.gpu import ON_GPU
from tests.support.quantized_weights import random_quantized


def pack_randomly(monkeypatch, kind):
    """Each weight is replaced by a random one of this kind. The interpreter plays a GPU with FP8 tensor cores."""
    pack, weight_of = TritonKernels.pack, cache(lambda rows, columns: random_quantized(kind, rows, columns))

    def pack_quantized(kernels, weight, *arguments, **keywords):
        return pack(kernels, weight_of(*weight.shape), *arguments, **keywords)

    monkeypatch.setattr(TritonKernels, "pack", pack_quantized)
    if not ON_GPU:
        monkeypatch.setattr(GpuTarget, "from_device", lambda device: GpuTarget(device, 89))
