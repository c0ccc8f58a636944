"""GPUs, as their maker's data sheets give them."""

from typing import NamedTuple


class GpuSpec(NamedTuple):
    """The published figures that an estimate is made from."""

    tflops: float  # dense, in bfloat16
    memory_gb: float
    memory_gbs: float  # GB a second
    peer_gbs: float  # to another GPU of its node, one way


GPUS = {
    "a100": GpuSpec(312, 80, 2039, 300),
    "h100": GpuSpec(989, 80, 3350, 450),
    "h200": GpuSpec(989, 141, 4800, 450),
    "b200": GpuSpec(2250, 180, 8000, 900),
    "l40s": GpuSpec(362, 48, 864, 32),
    "l4": GpuSpec(121, 24, 300, 32),
}
"""The first four in their SXM form."""

NODE_GPUS = 8
