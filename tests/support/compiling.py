"""Compiles Triton kernels for a GPU that is not here, from real calls on meta tensors.

Triton reads TRITON_INTERPRET as it is imported, so this needs a process of its own.
"""

import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from pdserve.kernels.cuda.target import GpuTarget

META = torch.device("meta")
GPUS = {
    80: GpuTarget(META, 80, 108, 163 << 10),
    89: GpuTarget(META, 89, 128, 99 << 10),
    90: GpuTarget(META, 90, 132, 227 << 10, (13, 0)),
    100: GpuTarget(META, 100, 148, 227 << 10, (13, 0)),
}
_run = JITFunction.run


class _Driver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, _):
        return 0


def compile_launches(capability, on_launch=lambda kernel: None):
    """From now on a launch compiles its kernel and runs nothing. Returns the target, and the names as they come."""
    target, compiled = GPUS[capability], {}
    driver.set_active(_Driver(capability))

    def launch(function, *arguments, grid, warmup, **options):
        for value in (*arguments, *options.values()):
            assert not isinstance(value, torch.Tensor) or value.is_meta, f"{function.__name__} got a host tensor"
        assert all(isinstance(size, int) for size in grid) and max(grid[1:], default=0) < 2**16, grid
        kernel = _run(function, *arguments, grid=grid, warmup=True, **options)
        assert kernel.metadata.shared <= target.shared_bytes, f"{kernel.name} needs {kernel.metadata.shared} bytes"
        assert kernel.asm["cubin"]
        compiled[kernel.hash] = f"{function.fn.__module__.rpartition('.')[2]}.{function.__name__}"
        on_launch(kernel)

    JITFunction.run = launch
    return target, compiled


def spilled_bytes(kernel):
    """The stack of one thread, which is where registers spill to."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def tensor_core_instructions(kernel):
    """With their shapes and types, as PTX spells them."""
    return sorted(set(re.findall(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)[\w.:]+", kernel.asm["ptx"])))
