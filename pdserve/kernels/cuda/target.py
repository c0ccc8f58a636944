"""The GPU that kernels are launched on, and the arithmetic of their grids."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class GpuTarget:
    """The properties of a GPU that tile sizes follow from. The defaults are for Triton's interpreter."""

    device: torch.device
    capability: int = 0  # 80 for an A100, 90 for an H100
    num_sms: int = 4
    shared_bytes: int = 99 << 10  # that one program can have
    cuda_version: tuple[int, ...] = ()  # that torch was built with, such as (12, 9)

    @classmethod
    def from_device(cls, device: torch.device) -> "GpuTarget":
        if device.type != "cuda":
            return cls(device)
        gpu: Any = torch.cuda.get_device_properties(device)
        capability = 10 * gpu.major + gpu.minor
        cuda_version = tuple(map(int, (torch.version.cuda or "0").split(".")))
        return cls(device, capability, gpu.multi_processor_count, gpu.shared_memory_per_block_optin, cuda_version)

    @property
    def pdl_options(self) -> dict[str, Any]:
        """Launch options for programmatic dependent launch (PDL): a kernel starts while the one before it runs.

        A kernel that is given them must call `await_inputs`.
        """
        return {"PDL": True, "launch_pdl": True} if self.capability >= 90 else {"PDL": False}

    def cache_view(self, kv_cache: Tensor) -> Tensor:
        """A KV cache as kernels take it. Triton has no FP8 before sm_89, so there it is bytes."""
        return (
            kv_cache.view(torch.uint8) if kv_cache.dtype is torch.float8_e4m3fn and self.capability < 89 else kv_cache
        )


def operand_type(kv_cache: Tensor) -> torch.dtype:
    """The type in which queries are multiplied with this cache's keys."""
    return torch.float16 if kv_cache.dtype is torch.float8_e4m3fn else kv_cache.dtype


def cdiv(count: int, size: int) -> int:
    """Division that rounds up."""
    return -(-count // size)


def next_power_of_2(count: int, least: int = 1) -> int:
    """Rounds up to a power of two, as every side of a tile must be."""
    return max(least, 1 << (count - 1).bit_length())
