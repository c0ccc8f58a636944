"""The GPU that kernels are launched on."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class GpuTarget:
    """The defaults are for Triton's interpreter."""

    device: torch.device
    capability: int = 0  # 80 for an A100, 90 for an H100
    num_sms: int = 4
    shared_bytes: int = 99 << 10  # that one program can have

    @classmethod
    def from_device(cls, device: torch.device) -> "GpuTarget":
        if device.type != "cuda":
            return cls(device)
        gpu: Any = torch.cuda.get_device_properties(device)
        return cls(device, 10 * gpu.major + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)

    @property
    def pdl_options(self) -> dict[str, Any]:
        """Launch options that let a kernel start while the one before it runs. It must call `await_inputs`."""
        return {"EARLY": True, "launch_pdl": True} if self.capability >= 90 else {"EARLY": False}

    def cache_view(self, pool: Tensor) -> Tensor:
        """A pool as kernels take it. Triton has no FP8 before sm_89, so there it is bytes."""
        return pool.view(torch.uint8) if pool.dtype is torch.float8_e4m3fn and self.capability < 89 else pool


def operand_type(pool: Tensor) -> torch.dtype:
    """In which queries meet this pool's keys."""
    return torch.float16 if pool.dtype is torch.float8_e4m3fn else pool.dtype


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int, least: int = 1) -> int:
    """To a power of two, as every side of a tile must be."""
    return max(least, 1 << (count - 1).bit_length())
