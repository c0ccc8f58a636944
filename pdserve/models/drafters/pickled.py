"""Reads the tensors of a `pytorch_model.bin`, with torch's restricted unpickler, which runs no code from the file."""

import pickle
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from pdserve.errors import StartupError, one_line
from pdserve.models.quantization.stored_tensor import StoredTensor

TYPE_NAMES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
}
"""safetensors' names for the types that such a head has."""


@dataclass(frozen=True, eq=False)
class MappedTensor(StoredTensor):
    """A tensor in a file that is mapped into memory, so that only the shards that are read are paged in."""

    whole: Tensor

    def read(self, *shard: range) -> Tensor:
        return self.whole[tuple(slice(each.start, each.stop) for each in shard)]


def pickled_tensors(path: Path) -> dict[str, StoredTensor]:
    """The tensors in the file, by their keys."""
    try:
        found = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:  # whose own message advises to turn the restriction off
        raise StartupError(f"cannot read {path}: it holds more than tensors. Convert it to safetensors.") from error
    except (OSError, RuntimeError, EOFError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {one_line(error)}") from error
    if not isinstance(found, dict) or not all(isinstance(each, Tensor) for each in found.values()):
        raise StartupError(f"cannot read {path}: it must hold a state dict, with a tensor for each name")
    return {
        str(key): MappedTensor(path, key, tuple(each.shape), TYPE_NAMES.get(each.dtype, str(each.dtype)), each.detach())
        for key, each in found.items()
    }
