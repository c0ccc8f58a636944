"""Reads the parameters of transformers' model from a checkpoint, whose names and layouts may be older ones."""

import logging
import re
from collections import defaultdict
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from pdserve.errors import StartupError
from pdserve.kernels.quantized import Weight
from pdserve.models.builders.weights import WeightLoader, shifted
from pdserve.models.generic.refusal import refusing_failures
from pdserve.models.loading.checkpoint import Checkpoint

log = logging.getLogger(__name__)

PREFIXES = ("model.", "", "transformer.", "backbone.", "model.language_model.")
"""What `Checkpoint` may have taken off the start of a tensor's name."""
MODEL_PREFIX = re.compile(r"^(model|transformer)\.(language_model\.)?")
EXPECTED_UNUSED = re.compile(r"^(vision|vit)_|inv_freq$|position_ids$|\.(attn|attention)\.(masked_)?bias$")


@dataclass
class Conversion:
    """Parameters that transformers computes from several tensors, or from one in another layout."""

    converter: Any  # a WeightConverter
    first_target: str
    sources: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by the pattern that each matches

    @property
    def only_stacks_experts(self) -> bool:
        """Whether it only stacks experts, or puts their gates' rows before their other rows, or both."""
        steps = [(type(step), vars(step).get("dim")) for step in self.converter.operations]
        stack, join = (MergeModulelist, 0), (Concatenate, 1)
        return steps in ([stack], [join], [stack, join]) and len(self.converter.source_patterns) <= 2


class ParameterReader:
    """Gives shards of the model's parameters, by their names in its `state_dict`."""

    def __init__(self, module: Any, weights: WeightLoader) -> None:
        self._module = module
        self._weights = weights
        self._parameters: dict[str, Tensor] = module.state_dict()  # on the meta device
        self._sources: dict[str, str | Conversion] = {}
        tied = module.all_tied_weights_keys
        if isinstance(weights.checkpoint, Checkpoint):
            self._match_names(weights.checkpoint)
        else:
            self._sources = {name: MODEL_PREFIX.sub("", name) for name in self._parameters if name not in tied}
        for pair in tied.items():  # as in transformers, two tied tensors that are both on disk are both read
            for missing, present in (pair, pair[::-1]):
                if missing not in self._sources and present in self._sources:
                    self._sources[missing] = self._sources[present]

    def are_tied(self, one: str, other: str) -> bool:
        return self._source(one) == self._source(other)

    def alignment(self, name: str) -> int:
        """The multiple of columns at which a matrix is best cut."""
        source = self._source(name)
        return self._weights.alignment(source if isinstance(source, str) else next(iter(source.sources.values()))[0])

    def read(self, name: str) -> Tensor:
        """A whole parameter, unquantized and in the type that the model declares, which for numbers is float32."""
        source = self._source(name)
        declared = self._parameters[name]
        if isinstance(source, Conversion):
            tensor = self._convert(name, source)
        elif declared.ndim or isinstance(self._weights.checkpoint, Checkpoint):
            tensor = self._weights.read(source, tuple(declared.shape))
        else:  # dummy weights have no scalars
            tensor = self._weights.read(source, (1,))[0]
        return tensor.to(declared.dtype, memory_format=torch.contiguous_format, copy=True)

    def read_matrix(self, name: str, *shard: range, transposed: bool = False, is_embedding: bool = False) -> Weight:
        """`WeightLoader.read_weight`, with a range for each dimension. An expert's rows must be its gate's or not."""
        source = self._source(name)
        shape = tuple(self._parameters[name].shape)
        if isinstance(source, str):
            return self._weights.read_weight(source, shape, *shard, transposed=transposed, is_embedding=is_embedding)
        if len(shape) == 3 and source.only_stacks_experts and not transposed:
            return self._read_expert(source, shape, *shard)
        matrix = self._convert(name, source)[tuple(slice(each.start, each.stop) for each in shard)].flatten(0, -2)
        return matrix.T if transposed else matrix

    def _source(self, name: str) -> str | Conversion:
        if name not in self._sources:
            raise StartupError(f"the checkpoint lacks the tensor {name}")
        return self._sources[name]

    def _match_names(self, checkpoint: Checkpoint) -> None:
        """Finds the parameter that each tensor is for, by transformers' own rules. As there, others are passed over."""
        transforms = get_model_conversion_mapping(self._module)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        base = self._module.base_model_prefix
        unused = []
        for stored in sorted(checkpoint.sizes, key=dot_natural_key):
            candidates = (
                rename_source_key(prefix + stored, *rules, base, self._parameters)
                for rules in ((renamings, converters), ([], []))
                for prefix in PREFIXES
            )
            target, pattern = next((each for each in candidates if each[0] in self._parameters), (None, None))
            if target is not None and pattern is not None:
                self._add_to_conversion(target, by_pattern[pattern]).sources[pattern].append(stored)
            elif target is not None:
                self._sources[target] = stored
            elif not EXPECTED_UNUSED.search(stored):
                unused.append(stored)
        if unused:
            log.warning("transformers' model has no use for %d tensors, such as %s", len(unused), unused[0])

    def _add_to_conversion(self, target: str, converter: Any) -> Conversion:
        """The conversion whose first result is `target`. It becomes the source of all its results."""
        conversion = self._sources.get(target)
        if not isinstance(conversion, Conversion):
            conversion = Conversion(converter, target)
            for pattern in converter.target_patterns:
                self._sources[target.replace(converter.target_patterns[0], pattern)] = conversion
        return conversion

    def _read_expert(
        self, conversion: Conversion, shape: tuple[int, ...], expert: range, rows: range, columns: range
    ) -> Weight:
        """Reads an expert's rows straight from the tensor that holds them, so that they stay quantized."""
        num_experts, num_rows, num_columns = shape
        patterns = conversion.converter.source_patterns
        part_rows = num_rows // len(patterns)
        part = rows.start // part_rows
        rows = shifted(rows, -part * part_rows)
        names = conversion.sources[patterns[part]]
        is_stacked = not isinstance(conversion.converter.operations[0], MergeModulelist)
        if len(names) != (1 if is_stacked else num_experts):
            raise StartupError(
                f"the checkpoint has {len(names)} tensors like {patterns[part]} for {conversion.first_target}, "
                f"but config.json implies {num_experts} experts"
            )
        if is_stacked:
            return self._weights.read_weight(names[0], (num_experts, part_rows, num_columns), expert, rows, columns)
        return self._weights.read_weight(names[expert.start], (part_rows, num_columns), rows, columns)

    def _convert(self, name: str, conversion: Conversion) -> Tensor:
        """Has transformers compute a parameter from its whole, dequantized sources."""
        checkpoint = self._weights.checkpoint
        assert isinstance(checkpoint, Checkpoint)
        converter = deepcopy(conversion.converter)
        for pattern, sources in conversion.sources.items():
            for source in sources:
                read = partial(self._weights.read, source, checkpoint.shape(source))
                converter.add_tensor(conversion.first_target, source, pattern, read)
        with refusing_failures(f"to convert the checkpoint's tensors to {name}"):
            result = converter.convert(conversion.first_target, model=self._module, config=self._module.config)[name]
        tensor: Tensor = result[0] if isinstance(result, list) else result
        expected = tuple(self._parameters[name].shape)
        if tuple(tensor.shape) != expected:
            raise StartupError(f"the tensor {name} has shape {tuple(tensor.shape)}, but config.json implies {expected}")
        return tensor
