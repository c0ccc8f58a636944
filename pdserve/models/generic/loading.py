"""Loads one rank's shard of the weights into a skeleton, one module at a time, so that none is held twice."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pdserve.kernels.quantized import Weight
from pdserve.kernels.weights import PackedWeight
from pdserve.layers.embedding import VocabShard
from pdserve.layers.model import ModelWeights
from pdserve.models.builders.weights import WeightAndBias, WeightLoader, shifted
from pdserve.models.generic import recognize
from pdserve.models.generic.forward_pass import PassHolder
from pdserve.models.generic.modules import (
    EmbeddingStandIn,
    ExpertsStandIn,
    JoinedLinears,
    LinearStandIn,
    LMHeadStandIn,
    MLPStandIn,
    NormStandIn,
)
from pdserve.models.generic.skeleton import Skeleton
from pdserve.models.generic.tensors import ParameterReader
from pdserve.system.machine import format_bytes
from pdserve.system.processes import trim_heap

log = logging.getLogger(__name__)

JOINED_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
UNPACKED_WARNING_SHARE = 0.1  # of a model's parameters


class ModuleLoader:
    """Gives each module of a pipeline stage either a stand-in with packed weights, or its own weights in float32."""

    def __init__(self, skeleton: Skeleton, weights: WeightLoader, holder: PassHolder) -> None:
        self._skeleton = skeleton
        self._weights = weights
        self._parallel = weights.parallel
        self._reader = ParameterReader(skeleton.module, weights)
        self._names = {module: name for name, module in skeleton.module.named_modules()}
        self._shared = (holder, weights.parallel.tp_group)  # the first arguments of every stand-in
        self._loaded: set[nn.Module] = set()
        self._stand_ins: list[Callable[..., Tensor]] = []
        self._unpacked: dict[str, Tensor] = {}

    def load(self, local_layers: range) -> ModelWeights:
        model = self._skeleton.module
        layers = self._skeleton.layers
        num_parameters = sum(parameter.numel() for parameter in model.parameters())
        for name, buffer in list(model.named_non_persistent_buffers()):
            _set_tensor(model, name, buffer.to(self._weights.kernels.device))

        # The largest weights go first: packing one briefly holds it three times.
        embedding = self._load_embedding(model.get_input_embeddings(), local_layers.start == 0)
        lm_head = self._load_lm_head(model.get_output_embeddings(), local_layers.stop == len(layers), embedding)
        self._stand_ins.clear()  # those two are listed apart
        for index in local_layers:
            self._load_tree(layers[index])
            trim_heap()
        self._loaded.add(layers)
        self._load_tree(model)

        self._warn_of_unpacked(num_parameters)
        return ModelWeights(embedding, [*self._stand_ins, *self._unpacked.values()], lm_head)

    def _load_tree(self, module: nn.Module, num_experts: int = 0) -> None:
        """`num_experts` is that of the mixture that the module is a part of, if it is."""
        if module in self._loaded:
            return
        self._loaded.add(module)
        # A router stays in float32, since rounding it would choose other experts.
        if recognize.is_linear(module) and recognize.features(module)[0] > num_experts:
            self._install(module, self._linear(module))
        elif mlp := recognize.recognize_mlp(module):
            self._install(module, self._mlp(module, mlp))
        elif experts := recognize.recognize_experts(module):
            self._install(module, self._experts(module, experts))
        else:
            self._load_plain(module)
            self._join_projections(module)
            stacks = [each for child in module.children() for each in child.parameters(False) if each.ndim == 3]
            num_experts = max([num_experts, *map(len, stacks)])
            for child in module.children():
                self._load_tree(child, num_experts)

    def _load_plain(self, module: nn.Module) -> None:
        """Reads the module's own tensors for transformers' code to use. If it is a norm, our kernel computes it."""
        prefix = self._names[module]
        for attribute in [key for key in module.state_dict() if "." not in key]:
            name = f"{prefix}.{attribute}".removeprefix(".")
            self._unpacked[name] = self._reader.read(name)
            _set_tensor(module, attribute, self._unpacked[name])
        if not list(module.children()) and (norm := recognize.recognize_norm(module)):
            module.forward = NormStandIn(*self._shared, norm)

    def _join_projections(self, module: nn.Module) -> None:
        """Packs an attention module's projections as one weight, if it has them all and they are alike."""
        children = dict(module.named_children())
        linears = [children[name] for name in JOINED_PROJECTIONS if name in children]
        if len(linears) < len(JOINED_PROJECTIONS) or not all(map(recognize.is_linear, linears)):
            return
        if len({(recognize.features(linear)[1], linear.bias is None) for linear in linears}) > 1:
            return
        columns = self._local_columns(linears[0])
        stand_in = LinearStandIn(*self._shared, self._row_parallel(linears, columns), columns)
        joined = JoinedLinears(stand_in, [recognize.features(linear)[0] for linear in linears])
        for index, linear in enumerate(linears):
            self._install(linear, partial(joined, index))
        self._stand_ins.append(stand_in)

    def _install(self, module: nn.Module, stand_in: Callable[..., Tensor]) -> None:
        """The module's weights become empty: code may ask for their type, and fails if it computes with them."""
        for name in module.state_dict():
            _set_tensor(module, name, torch.empty(0, device=self._weights.kernels.device))
        module.forward = stand_in
        self._loaded.add(module)
        self._stand_ins.append(stand_in)

    def _load_embedding(self, module: nn.Module, is_first_stage: bool) -> VocabShard | None:
        scale = recognize.recognize_embedding(module)
        if scale is None:
            return None
        assert isinstance(module, nn.Embedding)
        tokens = None
        if is_first_stage:
            rows = self._parallel.local_range(module.num_embeddings)
            weight = self._reader.read_matrix(self._name(module), rows, range(module.embedding_dim), is_embedding=True)
            tokens = VocabShard(self._weights.pack(weight), rows.start)
        self._install(module, EmbeddingStandIn(*self._shared, tokens, scale, module.embedding_dim))
        return tokens

    def _load_lm_head(self, module: nn.Linear, is_last_stage: bool, tokens: VocabShard | None) -> PackedWeight | None:
        packed = None
        if is_last_stage:
            rows = self._parallel.local_range(module.out_features)
            name = self._name(module)
            embedding_name = self._name(self._skeleton.module.get_input_embeddings())
            if tokens is not None and module.bias is None and self._reader.are_tied(name, embedding_name):
                packed = tokens.weight
            else:
                weight = self._reader.read_matrix(name, rows, range(module.in_features), is_embedding=True)
                packed = self._weights.pack(weight, self._joined_bias([(module, rows)]))
            packed = self._weights.kernels.as_lm_head(packed)
        self._install(module, LMHeadStandIn(*self._shared, packed, module.out_features))
        return packed

    def _linear(self, module: nn.Module) -> LinearStandIn:
        columns = self._local_columns(module)
        return LinearStandIn(*self._shared, self._row_parallel([module], columns), columns)

    def _mlp(self, module: nn.Module, shape: recognize.MLPShape) -> MLPStandIn:
        down = module.get_submodule(shape.down)
        intermediate_size = recognize.features(down)[1]
        shard = self._local_columns(down)
        parts = [
            (linear, shifted(shard, offset))
            for linear in map(module.get_submodule, shape.up)
            for offset in range(0, recognize.features(linear)[0], intermediate_size)
        ]
        columns = range(recognize.features(parts[0][0])[1])
        up = self._weights.pack(self._joined_matrix(parts, columns), self._joined_bias(parts), shape.activation)
        return MLPStandIn(*self._shared, up, self._row_parallel([down], shard))

    def _experts(self, module: nn.Module, shape: recognize.ExpertsShape) -> ExpertsStandIn:
        prefix = self._names[module]
        down_stack = module.get_parameter("down_proj")
        num_experts, hidden_size, size = (down_stack.mT if shape.transposed else down_stack).shape
        experts, shard = self._parallel.local_experts(num_experts, size, self._reader.alignment(f"{prefix}.down_proj"))

        def read(stack: str, expert: int, rows: range, columns: range) -> Weight:
            ranges = (columns, rows) if shape.transposed else (rows, columns)
            one_expert = range(expert, expert + 1)
            return self._reader.read_matrix(f"{prefix}.{stack}", one_expert, *ranges, transposed=shape.transposed)

        def read_up(expert: int) -> WeightAndBias:
            offsets = (0, size) if shape.activation.gated else (0,)
            parts = [read(shape.up, expert, shifted(shard, offset), range(hidden_size)) for offset in offsets]
            return self._weights.join(f"the first projections of {prefix}", parts), None

        def read_down(expert: int) -> WeightAndBias:
            return read("down_proj", expert, range(hidden_size), shard), None

        up = self._weights.pack_stack(f"{prefix}'s up projections", read_up, experts, shape.activation)
        down = self._weights.pack_stack(f"{prefix}'s down projections", read_down, experts)
        return ExpertsStandIn(*self._shared, up, down, experts.start)

    def _row_parallel(self, linears: list[nn.Module], columns: range) -> PackedWeight:
        """These columns of linear layers side by side, whose result is to be all-reduced. Rank 0 adds the biases."""
        parts = [(linear, range(recognize.features(linear)[0])) for linear in linears]
        bias = self._joined_bias(parts) if self._parallel.tp_group.rank == 0 else None
        return replace(self._weights.pack(self._joined_matrix(parts, columns), bias), float32_output=True)

    def _joined_matrix(self, parts: list[tuple[nn.Module, range]], columns: range) -> Weight:
        """These rows of these linear layers, one after another."""
        names = " and ".join(dict.fromkeys(self._names[linear] for linear, _ in parts))
        return self._weights.join(names, [self._matrix(linear, rows, columns) for linear, rows in parts])

    def _joined_bias(self, parts: list[tuple[nn.Module, range]]) -> Tensor | None:
        if parts[0][0].bias is None:
            return None
        biases = [self._reader.read(f"{self._names[linear]}.bias")[rows.start : rows.stop] for linear, rows in parts]
        return torch.cat(biases)

    def _local_columns(self, linear: nn.Module) -> range:
        return self._parallel.local_range(recognize.features(linear)[1], self._reader.alignment(self._name(linear)))

    def _matrix(self, linear: nn.Module, rows: range, columns: range) -> Weight:
        if isinstance(linear, Conv1D):
            return self._reader.read_matrix(self._name(linear), columns, rows, transposed=True)
        return self._reader.read_matrix(self._name(linear), rows, columns)

    def _name(self, module: nn.Module) -> str:
        """The name of a module's weight."""
        return f"{self._names[module]}.weight"

    def _warn_of_unpacked(self, num_parameters: int) -> None:
        tensors = self._unpacked
        if sum(tensor.numel() for tensor in tensors.values()) > UNPACKED_WARNING_SHARE * num_parameters:
            log.warning(
                "%s of weights, such as %s, have no kernel of ours. Every rank keeps them whole and in float32.",
                format_bytes(sum(tensor.nbytes for tensor in tensors.values())),
                max(tensors, key=lambda name: tensors[name].numel()),
            )


def _set_tensor(root: nn.Module, name: str, tensor: Tensor) -> None:
    """Replaces a parameter or a buffer, at a dotted name below `root`."""
    path, _, attribute = name.rpartition(".")
    owner = root.get_submodule(path)
    is_parameter = isinstance(getattr(owner, attribute), nn.Parameter)
    setattr(owner, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)
