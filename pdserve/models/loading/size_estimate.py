"""Estimates how many parameters a rank will read, from the tensors' names and before any is read."""

import re
from typing import Any

from pdserve.parallel.parallel_state import ParallelState

LAYER = re.compile(r"(?:layers|h)\.(\d+)\.")
EXPERT = re.compile(r"\.experts\.|moe\.(input|output)_linear")
REPLICATED = re.compile(r"norm|\bln_|_a_proj|\.indexer\.|\.gate\.|\.router\.|latent_proj")
KV_PROJ = re.compile(r"\.[kv]_proj\.")
EMBEDDING = re.compile(r"(embed_tokens|embeddings?|wte)\.")


def estimate_parameters(sizes: dict[str, int], config: dict[str, Any], parallel: ParallelState) -> int:
    """This rank's part of a checkpoint whose tensors have these numbers of elements. It may be a little low."""
    num_layers = config.get("n_layer") or config["num_hidden_layers"]
    tp_size = parallel.tp_group.size
    local_layers = parallel.local_layers(num_layers)
    is_first_stage = local_layers.start == 0
    is_last_stage = local_layers.stop == num_layers

    def is_on_this_stage(name: str) -> bool:
        if layer := LAYER.match(name):
            return int(layer[1]) in local_layers  # layers for multi-token prediction follow the model's own
        if EMBEDDING.match(name):
            return is_first_stage or (is_last_stage and "lm_head.weight" not in sizes)
        if name.startswith("wpe."):
            return is_first_stage
        return is_last_stage and not name.startswith("mtp.")

    def num_shards(name: str) -> int:
        if EXPERT.search(name):
            return tp_size * parallel.dp_group.size
        if KV_PROJ.search(name):
            return min(tp_size, config.get("num_key_value_heads") or tp_size)
        return 1 if REPLICATED.search(name) else tp_size

    return sum(size // num_shards(name) for name, size in sizes.items() if is_on_this_stage(name))
