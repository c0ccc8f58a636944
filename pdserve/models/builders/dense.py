"""The parts that many families share, built from the usual names."""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.kernels.interface import Activation, Norm, PackedWeight
from pdserve.layers.attention import Attention
from pdserve.layers.decoder import Decoder, ResidualBlock
from pdserve.layers.embedding import Embedding, LMHead
from pdserve.layers.mlp import MLP
from pdserve.layers.rope import RotaryEmbedding
from pdserve.models.builders.weights import OutputShard, WeightLoader, head_range
from pdserve.state.layout import StateSpec


def require(config: SimpleNamespace, field: str, *allowed: object) -> None:
    """Refuses a field that is there with any other value."""
    if (value := vars(config).get(field, allowed[0])) not in allowed:
        raise StartupError(f"{field} {value!r} is not supported for {config.model_type}; {allowed[0]!r} is")


def head_dim(config: SimpleNamespace) -> int:
    return int(vars(config).get("head_dim") or config.hidden_size // config.num_attention_heads)


def sliding_window(config: SimpleNamespace, layer: int) -> int | None:
    """For families whose `layer_types` are all attention."""
    kind = config.layer_types[layer]
    if kind not in ("full_attention", "sliding_attention"):
        raise StartupError(f"the layer type {kind!r} is not supported for {config.model_type}")
    if kind == "sliding_attention" and config.sliding_window is None:
        raise StartupError("layer_types has sliding_attention, but there is no sliding_window")
    return config.sliding_window if kind == "sliding_attention" else None


def build_attention(
    config: SimpleNamespace,
    weights: WeightLoader,
    at: str,
    rope: RotaryEmbedding | None,
    *,
    scale: float | None = None,
    window: int | None = None,
    bias: bool = False,
    out_bias: bool = False,
    head_norms: tuple[Norm, Norm] | None = None,
    sinks: bool = False,
    softcap: float | None = None,
    gated: bool = False,
    input_scale: float = 1.0,
    key_scale: float = 1.0,
    out_scale: float = 1.0,
) -> Attention:
    """`scale` is that of the scores. With `gated`, each head of q_proj is a query and then a gate for its output."""
    hidden, dim, q, kv = config.hidden_size, head_dim(config), config.num_attention_heads, config.num_key_value_heads
    if kv < 1 or q % kv:
        raise StartupError(f"num_attention_heads ({q}) must be a multiple of num_key_value_heads ({kv})")
    if window is not None and window < 1:
        raise StartupError(f"sliding_window must be at least 1, not {window}")
    heads = weights.parallel.local_heads(q, "attention heads")
    own_kv = head_range(weights.parallel.local_heads(kv, "KV heads", copies=True), dim)

    def read(kind: str, *depth: int) -> list[Tensor]:
        """The rows of the queries, keys and values, and then of any gate."""
        width = (1 + gated) * dim
        queries = weights.read(f"{at}.q_proj.{kind}", (q * width, *depth), head_range(heads, width))
        queries, *gate = (half.flatten(0, 1) for half in queries.unflatten(0, (-1, width)).split(dim, 1))
        state = [weights.read(f"{at}.{side}_proj.{kind}", (kv * dim, *depth), own_kv) for side in "kv"]
        return [torch.cat([queries, *state]), *gate]

    rows, biases = read("weight", hidden), read("bias") if bias else [None, None]
    scales = _each((1.0, len(heads) * dim), (key_scale, len(own_kv)), (1.0, len(own_kv)))
    return Attention(
        StateSpec("window" if window else "attention", kv, 2, dim, window),
        weights.pack(rows[0], biases[0], scale=scales, input_scale=input_scale),
        weights.row_parallel(f"{at}.o_proj", hidden, q * dim, head_range(heads, dim), bias=out_bias, scale=out_scale),
        dim**-0.5 if scale is None else scale,
        rope,
        head_norms,
        weights.read_float32(f"{at}.sinks", (q,), heads) if sinks else None,
        softcap,
        weights.pack(rows[1], biases[1], input_scale=input_scale) if gated else None,
    )


def build_mlp(
    weights: WeightLoader,
    at: str,
    hidden: int,
    inner: int,
    activation: Activation = Activation.SWIGLU,
    *,
    bias: bool = False,
    gate_scale: float = 1.0,
    scale: float = 1.0,
) -> MLP:
    """`gate_scale` applies before the activation, and `scale` to the result."""
    own = weights.parallel.local_range(inner)
    sides = {"gate": gate_scale, "up": 1.0} if activation.gated else {"up": 1.0}
    rows = [OutputShard(f"{at}.{side}_proj", inner, own) for side in sides]
    scales = _each(*((factor, len(own)) for factor in sides.values()))
    up = weights.column_parallel(rows, hidden, bias=bias, activation=activation, scale=scales)
    return MLP(up, weights.row_parallel(f"{at}.down_proj", hidden, inner, own, bias=bias, scale=scale))


def build_decoder(
    config: SimpleNamespace,
    weights: WeightLoader,
    layer: Callable[[int], list[ResidualBlock]],
    norm: Callable[[], Norm],
    max_positions: int,
    *,
    table: str = "embed_tokens",
    positions: str | None = None,
    embedding_scale: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Decoder:
    """Calls `layer` for this stage's layers, and `norm` for the final norm if this stage has it."""
    place, vocab, hidden, count = weights.parallel, config.vocab_size, config.hidden_size, config.num_hidden_layers
    own, embedding, head = place.local_layers(count), None, None
    # Largest first: packing a weight briefly holds it three times, which then fits in what is yet to load.
    if own.start == 0:
        learned = weights.vocab_parallel(positions, max_positions, hidden) if positions else None
        embedding = Embedding(weights.vocab_parallel(table, vocab, hidden), embedding_scale, learned)
    if own.stop == count:
        weight = replace(_head(config, weights, table, embedding), float32_output=True)
        if logit_scale != 1:
            weight = replace(weight, scale=_each((logit_scale, weight.out_features)).to(weights.kernels.device))
        if softcap:
            weight = replace(weight, activation=Activation.SOFTCAP, limit=softcap)
        head = LMHead(norm(), weight, vocab)
    layers = {index: layer(index) for index in own}
    model = Decoder(weights.kernels, place, embedding, layers, head, hidden, vocab, max_positions)
    if len(windows := {state.window for state, _ in model.state_specs() if state.window}) > 1:
        raise StartupError(f"windows of different sizes in one model are not supported: {sorted(windows)}")
    return model


def _head(config: SimpleNamespace, weights: WeightLoader, table: str, embedding: Embedding | None) -> PackedWeight:
    # As in transformers, a head that is on disk and differs from the embedding wins over the config.
    name = table if config.tie_word_embeddings and "lm_head.weight" not in weights.checkpoint else "lm_head"
    if embedding and name == table:
        return embedding.tokens.weight
    head = weights.vocab_parallel(name, config.vocab_size, config.hidden_size).weight
    if embedding and config.tie_word_embeddings and torch.equal(head.weight, embedding.tokens.weight.weight):
        return embedding.tokens.weight
    return head


def _each(*runs: tuple[float, int]) -> Tensor:
    """Each value, that many times."""
    return torch.cat([torch.full((count,), float(value)) for value, count in runs])
