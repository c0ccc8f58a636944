"""The bytes of a rank's weights: estimated from a checkpoint's headers before it loads, and counted afterwards."""

import re
from typing import Any

import torch
from torch import Tensor

from pdserve.layers.model import Model, find_parts
from pdserve.models.loading.checkpoint import LAYER, Checkpoint
from pdserve.models.quantization.online import bytes_per_weight
from pdserve.parallel.parallel_state import ParallelState

EXPERT = re.compile(r"\.experts\.|moe\.(input|output)_linear")
REPLICATED = re.compile(r"norm|\bln_|_a_proj|\.indexer\.|\.gate\.|\.router\.|latent_proj")
KV_PROJ = re.compile(r"\.[kv]_proj\.")
EMBEDDING = re.compile(r"(embed_tokens|embeddings?|wte)\.")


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
        if quantization is None:
            return checkpoint.nbytes(name, dtype)
        is_embedding = bool(EMBEDDING.match(name)) or name.startswith("lm_head.")
        return int(checkpoint.sizes[name] * bytes_per_weight(quantization, is_embedding))

    return _rank_share({name: loaded_bytes(name) for name in checkpoint.sizes}, config, parallel)


def weight_bytes(model: Model) -> int:
    """The bytes of a built model's weights, with their scales and any padding. A tied embedding counts once."""
    tensors = find_parts(model.weights, Tensor)
    return sum({id(tensor): tensor.nbytes for tensor in tensors}.values())


def _rank_share(sizes: dict[str, int], config: dict[str, Any], parallel: ParallelState) -> int:
    """This rank's part of a checkpoint whose tensors have these sizes."""
    num_layers = config.get("n_layer") or config["num_hidden_layers"]
    tp_size = parallel.tp_group.size
    local_layers = parallel.local_layers(num_layers)
    is_first_stage = local_layers.start == 0
    is_last_stage: bool = local_layers.stop == num_layers

    def is_on_this_stage(name: str) -> bool:
        if layer := LAYER.match(name):
            return int(layer[1]) in local_layers
        if EMBEDDING.match(name):
            return is_first_stage or (is_last_stage and "lm_head.weight" not in sizes)
        if name.startswith("wpe."):
            return is_first_stage
        return is_last_stage

    def num_shards(name: str) -> int:
        if EXPERT.search(name):
            return tp_size * parallel.dp_group.size
        if KV_PROJ.search(name):
            return min(tp_size, config.get("num_key_value_heads") or tp_size)
        return 1 if REPLICATED.search(name) else tp_size

    return sum(size // num_shards(name) for name, size in sizes.items() if is_on_this_stage(name))
