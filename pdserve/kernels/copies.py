"""Copies between the host and a device that neither has to wait for."""

import numpy as np
import torch
from torch import Tensor


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor in pinned memory, which the device can read by itself and torch reuses only once it has."""
    return tensor if device.type in ("cpu", "meta") else tensor.pin_memory()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a host tensor to the device, in stream order."""
    return pinned(tensor, device).to(device, non_blocking=True)


def upload_indices(indices: list[int] | list[list[int]], device: torch.device) -> Tensor:
    """Copies a list of integers to the device, as int64."""
    return upload(torch.from_numpy(np.array(indices, np.int64)), device)


def download(tensor: Tensor) -> Tensor:
    """Copies a tensor to the host. The result is valid once the device has done all that it was given so far."""
    return tensor if tensor.is_cpu or tensor.is_meta else tensor.to("cpu", non_blocking=True)
