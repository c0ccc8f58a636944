"""The text model's weights in a folder, by one name whatever wraps them and however they are quantized."""

import logging
import math
import re
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pdserve.errors import StartupError, one_line
from pdserve.models.loading import files
from pdserve.models.loading.digest import shard_digest
from pdserve.models.loading.range_checks import float16_problem
from pdserve.models.quantization.tensors import FLOAT_TYPES, FP8_TYPES, Fp8Tensor, Mxfp4Tensor, StoredTensor

log = logging.getLogger(__name__)

BODY = re.compile(r"^(model|transformer|backbone)\.")
WRAPPED = re.compile(r"^(model\.)?(language_model|text_model)\.")
SCALES = ("_scale_inv", "_scale", "_scales")  # the end of a scale's name; FP8 multiplies by both of the first two


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder, self._tensors = folder, _text_tensors(folder)
        self.format = files.weight_format(folder)
        self.digests: dict[str, int] = {}  # of the cuts read so far
        self.sizes: dict[str, int] = {}  # in elements, once widened
        for name, tensor in self._tensors.items():
            if name.endswith("_blocks"):
                self.sizes[name.removesuffix("_blocks")] = 2 * math.prod(tensor.shape)
            elif name.endswith("pre_quant_scale"):
                raise StartupError(f"the tensor {name} rescales a layer's inputs, which is not supported")
            elif not name.endswith(SCALES):
                self.sizes[name] = math.prod(tensor.shape)

    def __contains__(self, name: str) -> bool:
        return name in self.sizes

    @property
    def dtype(self) -> str:
        """The type that `--dtype auto` means: the checkpoint's own 16-bit type, or else float16 if that has the range.

        Quantized weights get bfloat16, unless the other tensors are float16.
        """
        types = {tensor.dtype for name, tensor in self._tensors.items() if name in self}
        if "BF16" in types or (self.format and "F16" not in types):
            return "bfloat16"
        if problem := self._float16_problem():
            wider = "bfloat16" if self.format else "float32"
            log.info("loading the weights in %s, since float16 lacks the range: %s", wider, problem)
            return wider
        return "float16"

    def read(self, name: str, shape: tuple[int, ...], *own: range) -> Tensor:
        """`own` cuts the first dimensions."""
        stored = self._stored(name)
        if stored.shape != shape:
            raise StartupError(f"the tensor {name} has shape {stored.shape}, but config.json implies {shape}")
        cuts = (*own, *map(range, shape[len(own) :]))
        tensor = stored.read(*cuts)
        bits = tensor.view(torch.uint16 if tensor.itemsize == 2 else torch.uint32)
        self.digests |= shard_digest(name, cuts, bits.numpy())
        return tensor

    def _float16_problem(self) -> str | None:
        """Every rank reads all the tensors that would be narrowed, so that all choose the same type."""
        for name in self.sizes:
            if name in self._tensors and self._tensors[name].dtype not in ("F32", *FP8_TYPES):
                continue
            stored = self._stored(name)
            if problem := float16_problem(name, stored.read(*map(range, stored.shape))):
                return problem
        return None

    def _stored(self, name: str) -> StoredTensor | Fp8Tensor | Mxfp4Tensor:
        if name not in self:
            raise StartupError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        values = self._tensors.get(name) or self._tensors[f"{name}_blocks"]
        scales = next((self._tensors[name + end] for end in SCALES if name + end in self._tensors), None)
        if scales is None and values.dtype in FLOAT_TYPES:
            return values
        if scales and self.format and self.format.name == "FP8" and values.dtype in FP8_TYPES:
            return Fp8Tensor(values, scales, self.format.block)
        if scales and self.format and self.format.name == "MXFP4" and name not in self._tensors:
            return Mxfp4Tensor(values, scales)
        raise StartupError(
            f"the tensor {name} is stored as {values.dtype} {'with' if scales else 'without'} scales, which is not "
            f"supported where the configs declare {self.format.name if self.format else 'no quantization'}"
        )


def _text_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors = []
    for path in files.weight_files(folder):
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    header = file.get_slice(key)
                    tensors.append(StoredTensor(path, key, tuple(header.get_shape()), header.get_dtype()))
        except (OSError, SafetensorError) as error:
            raise StartupError(f"cannot read {path}: {one_line(error)}") from error
    if any(WRAPPED.match(tensor.key) for tensor in tensors):
        tensors = [tensor for tensor in tensors if WRAPPED.match(tensor.key) or tensor.key.startswith("lm_head.")]
    return {BODY.sub("", WRAPPED.sub("", tensor.key)): tensor for tensor in tensors}
