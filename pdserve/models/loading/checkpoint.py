"""Reads the text model's weights from safetensors files, by one name whatever wraps or quantizes them."""

import itertools
import logging
import math
import re
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pdserve.errors import StartupError, one_line
from pdserve.kernels.quantized import QuantizedWeight, Weight
from pdserve.models.loading.deepseek_v4_files import with_transformers_names
from pdserve.models.loading.digest import shard_digest
from pdserve.models.loading.folder import quant_settings, weight_files, written_config
from pdserve.models.loading.quantized_digest import quantized_digest
from pdserve.models.loading.range_checks import float16_problem
from pdserve.models.quantization.config import parse_quant_config
from pdserve.models.quantization.kv_scales import read_kv_scales
from pdserve.models.quantization.quantized_tensor import QuantizedTensor
from pdserve.models.quantization.readers import find_weights, unsupported_storage
from pdserve.models.quantization.stored_tensor import FLOAT_TYPES, StoredTensor
from pdserve.models.registry import FAMILIES, WRAPPERS

log = logging.getLogger(__name__)

MODEL_PREFIX = re.compile(r"^(model|transformer|backbone)\.")
WRAPPER_PREFIX = re.compile(r"^(model\.)?(language_model|text_model)\.")  # in a multimodal model
UNWRAPPED = ("lm_head.", "mtp.")  # the parts of its text model that may lack that prefix
TOWER = re.compile(r"^(model\.)?(visual|vision_tower|mm_projector)\.")  # beside a text model without that prefix
KIMI_LAYERS = "language_model.model.blocks."  # as transformers saves Kimi K2.5's
LAYER = re.compile(r"(?:layers|h)\.(\d+)\.")
ROWS_AT_ONCE = 1024  # that are dequantized, so that no second matrix is held

Dimension = TypeVar("Dimension", bound=int | range)


class Checkpoint:
    """The weights in a model's folder. Only the files' headers are read until a weight is asked for.

    A quantized weight goes by the name and the shape that it has in an unquantized checkpoint.
    """

    def __init__(
        self,
        folder: Path,
        *,
        num_layers: float = math.inf,
        fp8_cache: bool = False,
        tensors: dict[str, StoredTensor] | None = None,
    ) -> None:
        """Layers for multi-token prediction, which may follow the model's `num_layers`, are left out in any format.

        `fp8_cache` says that the KV cache is FP8, which makes unusable KV scales an error.
        `tensors` are those of a draft head in the folder, to read in place of the model's.
        """
        self._folder = folder
        self._fp8_cache = fp8_cache
        if tensors is None:
            stored = text_model_tensors(folder)
            tensors = {name: each for name, each in stored.items() if not _is_for_mtp(name, num_layers)}
        self._tensors = tensors
        self._declarations = quant_settings(folder)
        self.quant_config = parse_quant_config(self._declarations)
        self._weights = find_weights(self._tensors, self.quant_config)
        self.digests: dict[str, int] = {}  # of the shards that have been read
        self.sizes = {name: math.prod(weight.shape) for name, weight in self._weights.items()}  # in parameters

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    @property
    def dtype(self) -> str:
        """The type that `--dtype auto` means: the checkpoint's own 16-bit type, or else float16 if that has the range.

        A quantized checkpoint gets bfloat16, unless its unquantized tensors are float16.
        """
        stored_types = {weight.dtype for weight in self._weights.values() if isinstance(weight, StoredTensor)}
        if "BF16" in stored_types or (self.quant_config and "F16" not in stored_types):
            return "bfloat16"
        if problem := self._float16_problem():
            wider = "bfloat16" if self.quant_config else "float32"
            log.info("loading the weights in %s, since float16 lacks the range: %s", wider, problem)
            return wider
        return "float16"

    def shape(self, name: str) -> tuple[int, ...]:
        """A weight's whole shape, as it would be unquantized."""
        weight = self._find(name)
        return weight.unpadded_shape() if isinstance(weight, QuantizedTensor) else weight.shape

    def read(self, name: str, shape: tuple[int, ...], *shard: range) -> Tensor:
        """A dequantized weight whose whole shape must be `shape`, with its first dimensions narrowed to `shard`."""
        ranges = _all_ranges(shape, shard)
        stored = self._find(name)
        if isinstance(stored, QuantizedTensor):
            if f"{name}_blocks" not in self._tensors:
                _check_shape(name, stored.unpadded_shape(), shape)
                return self._dequantize(name, stored, ranges)
            _check_shape(name, _swap_last(stored.shape), shape)  # gpt-oss's experts are (in, out) when unquantized
            return self._dequantize(name, stored, _swap_last(ranges)).mT
        _check_shape(name, stored.shape, shape)
        tensor = stored.read(*ranges)
        bits = tensor.view(torch.uint16 if tensor.itemsize == 2 else torch.uint32)
        self.digests |= shard_digest(name, ranges, bits.numpy())
        return tensor

    def read_indices(self, name: str, shape: tuple[int, ...], limit: int) -> Tensor:
        """A table of integers from 0 to below `limit`, as int32."""
        stored = self._weights.get(name)
        if not isinstance(stored, StoredTensor) or stored.dtype not in ("I32", "I64"):
            raise StartupError(f"the checkpoint in {self._folder} lacks the tensor {name}, or it is not of integers")
        _check_shape(name, stored.shape, shape)
        table = stored.read()
        if table.min() < 0 or table.max() >= limit:
            raise StartupError(f"the checkpoint is damaged: {name} must have numbers from 0 to {limit - 1}")
        table = table.to(torch.int32, copy=True)
        self.digests |= shard_digest(name, _all_ranges(shape, ()), table.view(torch.uint32).numpy())
        return table

    def read_weight(self, name: str, shape: tuple[int, ...], *shard: range, transposed: bool = False) -> Weight:
        """A matrix of shape (out_features, in_features), which is quantized if it is stored so.

        The arguments are those of `read`, but every dimension before the last two must be narrowed to one index.
        `transposed` says that the last two are (in_features, out_features).
        """
        ranges = _all_ranges(shape, shard)
        if any(len(each) != 1 for each in ranges[:-2]):
            raise ValueError(f"{shard} is more than one matrix of {name}")
        stored = self._find(name)
        if isinstance(stored, StoredTensor):
            matrix = self.read(name, shape, *shard).flatten(0, -2)
            return matrix.T if transposed else matrix
        if transposed:
            stored = stored.transposed()
            _check_shape(name, _swap_last(stored.unpadded_shape()), shape)
            ranges = _swap_last(ranges)
        else:
            _check_shape(name, stored.unpadded_shape(), shape)

        *stack, rows, columns = ranges
        weight, wanted = self._read_around(name, stored, tuple(each.start for each in stack), rows, columns)
        return weight if len(wanted) == weight.in_features else weight.columns(wanted)

    def group_size(self, name: str) -> int | None:
        """How many of a weight's columns share a scale. None means that it can be cut anywhere."""
        weight = self._weights.get(name)
        return weight.scheme.group_size if isinstance(weight, QuantizedTensor) else None

    def nbytes(self, name: str, dtype: torch.dtype) -> int:
        """The size of a whole tensor once it is loaded. Unquantized matrices get `dtype`, and vectors float32."""
        weight = self._weights[name]
        if isinstance(weight, QuantizedTensor):
            return weight.nbytes
        return self.sizes[name] * (dtype if len(weight.shape) > 1 else torch.float32).itemsize

    def kv_scales(self, attention: str) -> tuple[float, float] | None:
        """The scales of the keys and of the values in an FP8 KV cache, for a module such as "layers.0.self_attn"."""
        attention = attention.removesuffix(".")
        try:
            scales = read_kv_scales(self._tensors, self._declarations, attention)
        except StartupError as error:
            if not self._fp8_cache:
                return None  # a wider cache needs them only for a peer in FP8, which would not start
            raise StartupError(f"the KV cache cannot be FP8: {error}. Use --kv-cache-dtype bfloat16.") from error
        if scales is not None:
            self.digests |= shard_digest(f"{attention}.kv_scales", [range(2)], np.array(scales, "f4").view("u4"))
        return scales

    def _find(self, name: str) -> StoredTensor | QuantizedTensor:
        if name not in self:
            raise StartupError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        weight = self._weights[name]
        if isinstance(weight, StoredTensor) and weight.dtype not in FLOAT_TYPES:
            raise unsupported_storage(name, weight.dtype, False, self.quant_config)
        return weight

    def _read_around(
        self, name: str, stored: QuantizedTensor, index: tuple[int, ...], rows: range, columns: range
    ) -> tuple[QuantizedWeight, range]:
        """The whole groups and words that hold these columns of one matrix, and where the columns lie in them."""
        matrix_slice = stored.aligned_slice(index, rows, columns)
        weight = stored.read(matrix_slice)
        self.digests |= quantized_digest(name, weight, matrix_slice, columns)
        return weight, range(columns.start - matrix_slice.columns.start, columns.stop - matrix_slice.columns.start)

    def _dequantize(self, name: str, stored: QuantizedTensor, ranges: tuple[range, ...]) -> Tensor:
        *stack, rows, columns = ranges
        tensor = torch.empty(tuple(map(len, ranges)))
        if not tensor.numel():
            return tensor
        for index, matrix in zip(itertools.product(*stack), tensor.view(-1, len(rows), len(columns)), strict=True):
            weight, wanted = self._read_around(name, stored, index, rows, columns)
            for start in range(0, len(rows), ROWS_AT_ONCE):
                piece = slice(start, start + ROWS_AT_ONCE)
                matrix[piece] = weight[piece].dequantize()[:, wanted.start : wanted.stop]
        return tensor

    def _float16_problem(self) -> str | None:
        """Why float16 will not do. Every rank reads all that would be downcast, so that all choose the same type.

        A quantized weight is judged by its scales, and float16 scales show that it was made for float16.
        """
        for name, weight in self._weights.items():
            if isinstance(weight, StoredTensor) and weight.dtype == "F32":
                numbers = weight.read()
            elif isinstance(weight, QuantizedTensor) and weight.scales.dtype != "F16":
                numbers = torch.tensor([[weight.largest()]])
            else:
                continue
            if problem := float16_problem(name, numbers):
                return problem
        return None


def _all_ranges(shape: tuple[int, ...], shard: tuple[range, ...]) -> tuple[range, ...]:
    return (*shard, *map(range, shape[len(shard) :]))


def _swap_last(dimensions: tuple[Dimension, ...]) -> tuple[Dimension, ...]:
    return (*dimensions[:-2], dimensions[-1], dimensions[-2])


def _check_shape(name: str, stored: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if stored != expected:
        raise StartupError(f"the tensor {name} has shape {stored}, but config.json implies {expected}")


def _is_for_mtp(name: str, num_layers: float) -> bool:
    layer = LAYER.match(name)
    return int(layer[1]) >= num_layers if layer else name.startswith("mtp.")


def text_model_tensors(folder: Path) -> dict[str, StoredTensor]:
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
        tensors = [each for each in tensors if WRAPPER_PREFIX.match(each.key) or each.key.startswith(UNWRAPPED)]
    by_name = {_plain_name(tensor.key): tensor for tensor in tensors if not TOWER.match(tensor.key)}
    model_type = str(written_config(folder).get("model_type"))
    family = FAMILIES.get(WRAPPERS.get(model_type) or model_type)
    if family == "deepseek_v4":
        return with_transformers_names(by_name)
    if family == "gemma4":  # some of ModelOpt's exports have the experts under vLLM's name for them
        return {name.replace(".moe.experts.", ".experts."): tensor for name, tensor in by_name.items()}
    return by_name


def _plain_name(key: str) -> str:
    return MODEL_PREFIX.sub("", WRAPPER_PREFIX.sub("", key.replace(KIMI_LAYERS, "layers.")))
