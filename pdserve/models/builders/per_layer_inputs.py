"""Builds Gemma 4's per-layer embeddings. A checkpoint holds the tables of all layers side by side in one tensor."""

from types import SimpleNamespace

from torch import Tensor

from pdserve.errors import StartupError
from pdserve.kernels.weights import Activation
from pdserve.layers.embedding import VocabShard
from pdserve.layers.gemma4 import PerLayerInput
from pdserve.models.builders.weights import OutputShard, WeightLoader, head_range, shifted

MEAN_SCALE = 2**-0.5  # of the sum of an input's two terms


def build_per_layer_inputs(config: SimpleNamespace, weights: WeightLoader, layers: range) -> dict[int, PerLayerInput]:
    """The sublayer of each of these layers, or nothing for a model without per-layer embeddings."""
    width = config.hidden_size_per_layer_input
    if not width:
        return {}
    hidden_size = config.hidden_size
    tables = _read_tables(config, weights, layers)
    embedding_norm = weights.norm("per_layer_projection_norm", width, config.rms_norm_eps)

    def build(layer: int) -> PerLayerInput:
        embedding_proj = None
        if weights.parallel.tp_group.rank == 0:
            rows = shifted(range(width), layer * width)
            shard = OutputShard("per_layer_model_projection", config.num_hidden_layers * width, rows)
            embedding_proj = weights.column_parallel([shard], hidden_size, scale=hidden_size**-0.5)
        gate = OutputShard(f"layers.{layer}.per_layer_input_gate", width, range(width))
        out = OutputShard(f"layers.{layer}.per_layer_projection", hidden_size, range(hidden_size))
        return PerLayerInput(
            table=tables[layer],
            table_scale=width**0.5,
            embedding_proj=embedding_proj,
            embedding_norm=embedding_norm,
            gate_proj=weights.column_parallel([gate], hidden_size, activation=Activation.GELU_TANH),
            out_proj=weights.column_parallel([out], width, scale=MEAN_SCALE),
        )

    return {layer: build(layer) for layer in layers}


def _read_tables(config: SimpleNamespace, weights: WeightLoader, layers: range) -> dict[int, VocabShard]:
    """This rank's rows of each layer's table. They are read together, since a row may have one scale for all."""
    vocab_size = config.vocab_size_per_layer_input
    if vocab_size < config.vocab_size:
        raise StartupError(
            f"vocab_size_per_layer_input ({vocab_size}) below vocab_size ({config.vocab_size}) is not supported"
        )
    width = config.hidden_size_per_layer_input
    rows = weights.parallel.local_range(vocab_size)
    shape = (vocab_size, config.num_hidden_layers * width)
    whole = weights.read_weight(
        "embed_tokens_per_layer.weight", shape, rows, head_range(layers, width), is_embedding=True
    )

    tables = {}
    for position, layer in enumerate(layers):
        columns = shifted(range(width), position * width)
        table = whole[:, columns.start : columns.stop] if isinstance(whole, Tensor) else whole.columns(columns)
        tables[layer] = VocabShard(weights.pack(table), rows.start)
    return tables
