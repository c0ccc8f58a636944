"""Reads the text model's weights from safetensors files, by one name whatever wraps or quantizes them."""

import logging
import math
import re
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pdserve.errors import StartupError, one_line
from pdserve.models.loading.digest import shard_digest
from pdserve.models.loading.folder import read_quant_config, weight_files
from pdserve.models.loading.range_checks import float16_problem
from pdserve.models.quantization.fp8 import FP8_TYPES, Fp8Tensor
from pdserve.models.quantization.mxfp4 import Mxfp4Tensor
from pdserve.models.quantization.stored_tensor import FLOAT_TYPES, StoredTensor

log = logging.getLogger(__name__)

MODEL_PREFIX = re.compile(r"^(model|transformer|backbone)\.")
WRAPPER_PREFIX = re.compile(r"^(model\.)?(language_model|text_model)\.")  # in a multimodal model
SCALE_SUFFIXES = ("_scale_inv", "_scale", "_scales")  # FP8 multiplies by both of the first two


class Checkpoint:
    """The weights in a model's folder. Only the files' headers are read until a weight is asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors = _text_model_tensors(folder)
        self.quant_config = read_quant_config(folder)
        self.digests: dict[str, int] = {}  # of the shards that have been read
        self.sizes: dict[str, int] = {}  # each weight's number of elements, once dequantized
        for name, tensor in self._tensors.items():
            if name.endswith("_blocks"):  # MXFP4 has two values in a byte
                self.sizes[name.removesuffix("_blocks")] = 2 * math.prod(tensor.shape)
            elif name.endswith("pre_quant_scale"):
                raise StartupError(f"the tensor {name} rescales a layer's inputs, which is not supported")
            elif not name.endswith(SCALE_SUFFIXES):
                self.sizes[name] = math.prod(tensor.shape)

    def __contains__(self, name: str) -> bool:
        return name in self.sizes

    @property
    def dtype(self) -> str:
        """The type that `--dtype auto` means: the checkpoint's own 16-bit type, or else float16 if that has the range.

        Quantized weights get bfloat16, unless the other tensors are float16.
        """
        stored_types = {tensor.dtype for name, tensor in self._tensors.items() if name in self}
        if "BF16" in stored_types or (self.quant_config and "F16" not in stored_types):
            return "bfloat16"
        if problem := self._float16_problem():
            wider = "bfloat16" if self.quant_config else "float32"
            log.info("loading the weights in %s, since float16 lacks the range: %s", wider, problem)
            return wider
        return "float16"

    def read(self, name: str, shape: tuple[int, ...], *shard: range) -> Tensor:
        """A dequantized weight whose whole shape must be `shape`, with its first dimensions narrowed to `shard`."""
        stored = self._find(name)
        if stored.shape != shape:
            raise StartupError(f"the tensor {name} has shape {stored.shape}, but config.json implies {shape}")
        ranges = (*shard, *map(range, shape[len(shard) :]))
        tensor = stored.read(*ranges)
        bits = tensor.view(torch.uint16 if tensor.itemsize == 2 else torch.uint32)
        self.digests |= shard_digest(name, ranges, bits.numpy())
        return tensor

    def _float16_problem(self) -> str | None:
        """Why float16 will not do. Every rank reads all that would be downcast, so that all choose the same type."""
        for name in self.sizes:
            if name in self._tensors and self._tensors[name].dtype not in ("F32", *FP8_TYPES):
                continue
            stored = self._find(name)
            if problem := float16_problem(name, stored.read(*map(range, stored.shape))):
                return problem
        return None

    def _find(self, name: str) -> StoredTensor | Fp8Tensor | Mxfp4Tensor:
        """The reader of a weight. A new quantized format is recognised here."""
        if name not in self:
            raise StartupError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        values = self._tensors.get(name) or self._tensors[f"{name}_blocks"]
        scales = next((self._tensors[name + end] for end in SCALE_SUFFIXES if name + end in self._tensors), None)
        quant = self.quant_config
        if scales is None and values.dtype in FLOAT_TYPES:
            return values
        if scales and quant and quant.name == "FP8" and values.dtype in FP8_TYPES:
            return Fp8Tensor(values, scales, quant.block)
        if scales and quant and quant.name == "MXFP4" and name not in self._tensors:
            return Mxfp4Tensor(values, scales)
        raise StartupError(
            f"the tensor {name} is stored as {values.dtype} {'with' if scales else 'without'} scales, which is not "
            f"supported where the configs declare {quant.name if quant else 'no quantization'}"
        )


def _text_model_tensors(folder: Path) -> dict[str, StoredTensor]:
    """The tensors in the files, less any vision tower's, by their names without the prefixes."""
    tensors = []
    for path in weight_files(folder):
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    header = file.get_slice(key)
                    tensors.append(StoredTensor(path, key, tuple(header.get_shape()), header.get_dtype()))
        except (OSError, SafetensorError) as error:
            raise StartupError(f"cannot read {path}: {one_line(error)}") from error
    if any(WRAPPER_PREFIX.match(tensor.key) for tensor in tensors):
        tensors = [each for each in tensors if WRAPPER_PREFIX.match(each.key) or each.key.startswith("lm_head.")]
    return {MODEL_PREFIX.sub("", WRAPPER_PREFIX.sub("", tensor.key)): tensor for tensor in tensors}
