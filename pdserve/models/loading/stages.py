"""Cuts a model's layers into pipeline stages, so that a layer that shares a KV cache is in the stage that has it."""

from typing import Any

from pdserve.errors import StartupError
from pdserve.parallel.parallel_state import even_stages


def kv_source_layers(config: dict[str, Any]) -> dict[int, int]:
    """For each of the last `num_kv_shared_layers`, the layer whose KV cache it reads: the last other of its type."""
    num_shared = config.get("num_kv_shared_layers")
    if not num_shared:
        return {}
    layer_types = config["layer_types"]
    if not 0 < num_shared < len(layer_types):
        raise StartupError(f"num_kv_shared_layers {num_shared} is not supported with {len(layer_types)} layers")
    first_shared = len(layer_types) - num_shared
    last_of_type = {layer_type: layer for layer, layer_type in enumerate(layer_types[:first_shared])}
    if missing := set(layer_types[first_shared:]) - last_of_type.keys():
        raise StartupError(f"num_kv_shared_layers {num_shared} leaves no {min(missing)} layer with a KV cache to share")
    return {layer: last_of_type[layer_types[layer]] for layer in range(first_shared, len(layer_types))}


def pipeline_stages(config: dict[str, Any], pp_size: int) -> list[range]:
    """The layers of each stage. Stages are about equally long, unless shared KV caches make the last one longer."""
    num_layers = config.get("n_layer") or config["num_hidden_layers"]
    stages = even_stages(num_layers, pp_size)
    first_source = min(kv_source_layers(config).values(), default=num_layers)
    if stages[-1].start <= first_source:
        return stages

    if first_source < pp_size - 1:
        raise StartupError(
            f"--pp-size can be at most {first_source + 1} for this model: with its num_kv_shared_layers, "
            f"layers {first_source} to {num_layers - 1} share KV caches, and so must be in one stage"
        )
    return [*even_stages(first_source, pp_size - 1), range(first_source, num_layers)]
