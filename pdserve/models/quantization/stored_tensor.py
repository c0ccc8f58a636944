"""One tensor in a safetensors file."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

# safetensors' names for types.
FLOAT_TYPES = ("F32", "F16", "BF16")
EXPONENT_TYPES = ("U8", "F8_E8M0")  # of scales that are powers of two
ITEM_SIZES = {"F32": 4, "I32": 4, "F16": 2, "BF16": 2}  # the other types that weights are made of have one byte


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's header, from which any shard of it can be read."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def itemsize(self) -> int:
        return ITEM_SIZES.get(self.dtype, 1)

    def read(self, *shard: range) -> Tensor:
        """The tensor, with its first dimensions narrowed to these ranges."""
        # The file is opened for each read: one that stays mapped would count as a second copy of the weights.
        with safe_open(self.path, "pt") as file:
            slices = tuple(slice(each.start, each.stop) for each in shard)
            tensor: Tensor = file.get_slice(self.key)[slices] if slices else file.get_tensor(self.key)
        return tensor


class SwappedTensor(StoredTensor):
    """A stored tensor with its last two dimensions swapped."""

    @classmethod
    def of(cls, stored: StoredTensor) -> "SwappedTensor":
        return cls(stored.path, stored.key, (*stored.shape[:-2], *stored.shape[:-3:-1]), stored.dtype)

    def read(self, *shard: range) -> Tensor:
        *stack, rows, columns = (*shard, *map(range, self.shape[len(shard) :]))
        return super().read(*stack, columns, rows).mT
