"""Builds one rank's shard of a model from transformers' layers, and checks it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import transformers

from pdserve.errors import StartupError
from pdserve.models.builders.weights import WeightLoader
from pdserve.models.generic.attention import connect_attention
from pdserve.models.generic.comparison import check_cache_range, compare_attention, compare_layers, plain_pass
from pdserve.models.generic.forward_pass import PassHolder
from pdserve.models.generic.fused_attention import fuse_attention
from pdserve.models.generic.fused_layer import fuse_layer
from pdserve.models.generic.loading import ModuleLoader
from pdserve.models.generic.model import TransformersModel
from pdserve.models.generic.probe import describe_attention, probe
from pdserve.models.generic.refusal import UnsupportedModelError, naming_refusals
from pdserve.models.generic.skeleton import Skeleton, make_skeleton
from pdserve.models.generic.stages import keep_stage
from pdserve.parallel.parallel_state import ParallelState

log = logging.getLogger(__name__)

VERSION = transformers.__version__


def prepare(config: dict[str, Any], parallel: ParallelState) -> Skeleton:
    """The model without weights. Most models that cannot be served are refused here, before any are read."""
    if parallel.dp_group.size > 1:
        raise StartupError("--enable-dp-attention does not work with transformers' layers. Use --dp-size alone.")
    with naming_refusals(config["model_type"]):
        return make_skeleton(config)


def least_bytes(skeleton: Skeleton, dtype: torch.dtype, is_quantized: bool, parallel: ParallelState) -> int:
    """A low estimate of this rank's weights, for when there is no checkpoint to go by."""
    num_parameters = sum(parameter.numel() for parameter in skeleton.module.parameters())
    bits = 4 if is_quantized else 8 * dtype.itemsize
    return int(num_parameters * bits // (8 * parallel.tp_group.size * parallel.pp_group.size))


def build(skeleton: Skeleton, weights: WeightLoader, pool_dtype: torch.dtype) -> TransformersModel:
    """Loads this rank's weights into the skeleton, and runs the start-up checks. All ranks of a stage must call it."""
    family = skeleton.config.model_type
    holder = PassHolder()
    local_layers = weights.parallel.local_layers(len(skeleton.layers))
    with naming_refusals(family):
        loaded = ModuleLoader(skeleton, weights, holder).load(local_layers)
        connect_attention(skeleton.layers, holder)
        keep_stage(skeleton.layers, local_layers, holder)
        model = TransformersModel(skeleton, holder, weights.kernels, weights.parallel, local_layers, loaded, {})
        model = _checked(model, pool_dtype)
    log.info("%s runs through the layers of transformers %s, and agrees with their plain forward pass", family, VERSION)
    return model


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Some container images turn TF32 on, whose rounding the checks would take for a difference."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@_without_tf32()
def _checked(model: TransformersModel, pool_dtype: torch.dtype) -> TransformersModel:
    """The model with the paged attention that its layers ask for, once it has passed both checks."""
    trace = probe(model)
    attention = {layer: describe_attention(model, layer, call) for layer, call in trace.calls.items()}
    model = replace(model, attention=attention)
    windows = {spec.window for spec, _ in model.state_specs() if spec.window}
    if len(windows) > 1:
        raise UnsupportedModelError(f"it has windows of different sizes: {sorted(windows)}")

    for layer, call in trace.calls.items():
        compare_attention(layer, attention[layer], call)
    expected = plain_pass(model)
    fuse_attention(model, trace)
    for layer in model.local_layers:
        module = model.skeleton.layers[layer]
        fuse_layer(module, *trace.arguments[module])
    compare_layers(model, expected)
    check_cache_range(trace.calls, pool_dtype)
    return model
