"""The bytes of a rank's weights: estimated from a checkpoint's headers before it loads, and counted afterwards."""

import re
from typing import Any

import torch
from torch import Tensor

from pdserve.layers.model import Model, find_parts
from pdserve.models.loading.checkpoint import LAYER, Checkpoint
from pdserve.models.loading.stages import kv_source_layers, pipeline_stages
from pdserve.models.quantization.online import bytes_per_weight
from pdserve.parallel.parallel_state import ParallelState

EXPERT = re.compile(r"\.experts\.|moe\.(input|output)_linear")
REPLICATED = re.compile(
    r"norm|\bln_|(q|kv)_a_proj|\.(indexer|compressor|gate|router|kv_proj)\.|latent_proj|_hc\.|^hc_head\.|\.per_layer_"
)
FLOAT32 = re.compile(r"\.(gate|router|router\.\w+|weights_proj)\.weight$|(_hc|^hc_head)\.|\.(tid2eid|position_bias)$")
"""Routers and the other matrices that are held in float32, whatever the model's type and quantization."""
KV_PROJ = re.compile(r"\.[kv]_proj\.")
EMBEDDING = re.compile(r"(embed_tokens|embeddings?|wte)\.")
ALL_LAYERS = re.compile(r"embed_tokens_per_layer\.|per_layer_model_projection\.")  # with a slice for each layer


def estimate_bytes(
    checkpoint: Checkpoint,
    config: dict[str, Any],
    parallel: ParallelState,
    dtype: torch.dtype,
    quantization: str | None,
) -> int:
    """The bytes that this rank will keep, if it quantizes with `quantization` as it loads. It may be a little low.

    It goes by the tensors' names. Building the model on the meta device would be exact, but makes torch import its
    compiler, which costs every rank time and memory.
    """

    def loaded_bytes(name: str) -> int:
        if FLOAT32.search(name):
            return checkpoint.sizes[name] * torch.float32.itemsize
        if quantization is None:
            return checkpoint.nbytes(name, dtype)
        is_embedding = bool(EMBEDDING.match(name)) or name.startswith(("lm_head.", "embed_tokens_per_layer."))
        return int(checkpoint.sizes[name] * bytes_per_weight(quantization, is_embedding))

    return _rank_share({name: loaded_bytes(name) for name in checkpoint.sizes}, config, parallel)


def weight_bytes(model: Model) -> int:
    """The bytes of a built model's weights, with their scales and any padding. A tied embedding counts once."""
    tensors = find_parts(model.weights, Tensor)
    return sum({id(tensor): tensor.nbytes for tensor in tensors}.values())


def _rank_share(sizes: dict[str, int], config: dict[str, Any], parallel: ParallelState) -> int:
    """This rank's part of a checkpoint whose tensors have these sizes."""
    stages = pipeline_stages(config, parallel.pp_group.size)
    local_layers = stages[parallel.pp_group.rank]
    is_first_stage = local_layers == stages[0]
    is_last_stage = local_layers == stages[-1]
    tp_size = parallel.tp_group.size
    kv_sources = kv_source_layers(config)
    overrides = {int(layer): fields for layer, fields in (config.get("per_layer_config") or {}).items()}

    def stage_share(name: str) -> float:
        if layer := LAYER.match(name):
            return int(layer[1]) in local_layers
        if ALL_LAYERS.match(name):
            return len(local_layers) / stages[-1].stop
        if EMBEDDING.match(name):
            return is_first_stage or (is_last_stage and "lm_head.weight" not in sizes)
        if name.startswith("wpe."):
            return is_first_stage
        return is_last_stage

    def kv_share(name: str, layer: int) -> float:
        if layer in kv_sources:  # whose k_proj and v_proj may be in the files, but are not read
            return 0
        num_heads = (config | overrides.get(layer, {})).get("num_key_value_heads") or tp_size
        is_read_twice = config.get("attention_k_eq_v") and name.replace(".k_proj.", ".v_proj.") not in sizes
        return (2 if is_read_twice else 1) / min(tp_size, num_heads)

    def rank_share(name: str) -> float:
        if EXPERT.search(name):
            return 1 / (tp_size * parallel.dp_group.size)
        if KV_PROJ.search(name) and (layer := LAYER.match(name)):
            return kv_share(name, int(layer[1]))
        if ".o_a_proj." in name:  # DeepSeek-V4 splits it by groups of heads
            return 1 / min(tp_size, config["o_groups"])
        if name.startswith("per_layer_model_projection."):
            return parallel.tp_group.rank == 0
        return 1 if REPLICATED.search(name) else 1 / tp_size

    return int(sum(size * stage_share(name) * rank_share(name) for name, size in sizes.items()))
