"""A kernel's arguments, on the device under test."""

from dataclasses import is_dataclass, replace

import torch

from tests.support.gpu import DEVICE


def copy_to_device(value, device=DEVICE, copy=True):
    """With `copy`, a kernel cannot change what its reference kernel is given."""
    if isinstance(value, tuple):
        parts = [copy_to_device(part, device, copy) for part in value]
        return tuple(parts) if type(value) is tuple else type(value)(*parts)
    if is_dataclass(value):
        return replace(value, **{name: copy_to_device(field, device, copy) for name, field in vars(value).items()})
    return value.to(device, copy=copy) if isinstance(value, torch.Tensor) else value


def to_device(value, device=DEVICE):
    """What is there already stays the same tensor, so that a kernel's writes to it can be seen."""
    return copy_to_device(value, device, copy=False)
