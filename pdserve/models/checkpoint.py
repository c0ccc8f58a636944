"""Reads safetensors weights one at a time, straight into the kernels' packed form."""

import math
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pdserve.errors import StartupError, one_line
from pdserve.models.files import weight_files

FLOAT_TYPES = ("F32", "F16", "BF16")


class Checkpoint:
    """The tensors of a model folder, by their names without the wrapper's prefix."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._places: dict[str, tuple[Path, str]] = {}
        self._digests: dict[str, bytes] = {}
        self.sizes: dict[str, int] = {}
        self._types: dict[str, str] = {}
        for path in weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (not a dict)
                        name, header = (
                            key.removeprefix("model.").removeprefix("transformer.").removeprefix("backbone."),
                            file.get_slice(key),
                        )
                        self._places[name] = (path, key)
                        self.sizes[name], self._types[name] = math.prod(header.get_shape()), header.get_dtype()
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read {path}: {one_line(error)}") from error

    def __contains__(self, name: str) -> bool:
        return name in self._places

    @property
    def dtype(self) -> str:
        """The 16-bit type that loses least: the checkpoint's own, or float16 for float32."""
        return "bfloat16" if "BF16" in self._types.values() else "float16"

    @property
    def digest(self) -> str:
        """Of the tensors read so far, however they are sharded."""
        return xxhash.xxh3_64_hexdigest(b"".join(digest for _, digest in sorted(self._digests.items())))

    def read(self, name: str, shape: tuple[int, ...], *own: range) -> Tensor:
        if name not in self:
            raise StartupError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        if self._types[name] not in FLOAT_TYPES:
            raise StartupError(f"the tensor {name} is stored as {self._types[name]}, which is not supported")
        path, key = self._places[name]
        # Opened for each tensor: a file that stays mapped would count as a second copy of the weights.
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        if tensor.shape != shape:
            raise StartupError(f"the tensor {name} has shape {tuple(tensor.shape)}, but config.json implies {shape}")
        self._digests[name] = xxhash.xxh3_64_digest(tensor.view(torch.uint8).numpy().data)
        return tensor[tuple(slice(part.start, part.stop) for part in own)]
