"""GPUs, as their maker's data sheets give them."""

from typing import NamedTuple


class GpuSpec(NamedTuple):
    """The published figures that an estimate is made from."""

    tflops: float  # dense, in bfloat16
    memory_gb: float
    memory_gbs: float  # GB a second
    peer_gbs: float  # to another GPU of its node, one way
    fp8_tflops: float | None = None  # dense. GPUs have FP8 tensor cores from sm_89 on.
    int8_tops: float | None = None  # dense. Where it is not given, it is the FP8 rate.


GPUS = {
    "a100": GpuSpec(312, 80, 2039, 300, int8_tops=624),
    "h100": GpuSpec(989, 80, 3350, 450, 1979),
    "h200": GpuSpec(989, 141, 4800, 450, 1979),
    "b200": GpuSpec(2250, 180, 8000, 900, 4500),
    "l40s": GpuSpec(362, 48, 864, 32, 733),
    "l4": GpuSpec(121, 24, 300, 32, 242),
}
"""The first four in their SXM form."""

NODE_GPUS = 8
