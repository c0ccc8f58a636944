"""How many parameters a rank will read, judged from the tensors' names before any is read. It may be a little low."""

import re
from typing import Any

from pdserve.parallel.parallel_state import ParallelState

LAYER = re.compile(r"(?:layers|h)\.(\d+)\.")
EXPERT = re.compile(r"\.experts\.|moe\.(input|output)_linear")
COPIED = re.compile(r"norm|\bln_|_a_proj|\.indexer\.|\.gate\.|\.router\.|latent_proj")
KEYS_AND_VALUES = re.compile(r"\.[kv]_proj\.")
TOKENS = re.compile(r"(embed_tokens|embeddings?|wte)\.")


def estimate_parameters(sizes: dict[str, int], config: dict[str, Any], place: ParallelState) -> int:
    count, ranks = config.get("n_layer") or config["num_hidden_layers"], place.tp_group.size
    layers = place.local_layers(count)
    first, last = layers.start == 0, layers.stop == count

    def held(name: str) -> bool:
        if layer := LAYER.match(name):
            return int(layer[1]) in layers  # layers for multi-token prediction follow the model's own
        if TOKENS.match(name):
            return first or (last and "lm_head.weight" not in sizes)
        return first if name.startswith("wpe.") else last and not name.startswith("mtp.")

    def sharing(name: str) -> int:
        if EXPERT.search(name):
            return ranks * place.dp_group.size
        if KEYS_AND_VALUES.search(name):
            return min(ranks, config.get("num_key_value_heads") or ranks)
        return 1 if COPIED.search(name) else ranks

    return sum(size // sharing(name) for name, size in sizes.items() if held(name))
