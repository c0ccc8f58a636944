"""The parts that many families share, built from the usual names."""

from collections.abc import Callable
from types import SimpleNamespace

from pdserve.kernels.interface import Activation, Norm
from pdserve.layers.attention import Attention
from pdserve.layers.decoder import Decoder, Residual
from pdserve.layers.ends import Embedding, Head
from pdserve.layers.mlp import Mlp
from pdserve.layers.rope import Rope
from pdserve.models.weights import Rows, Weights, times
from pdserve.state.layout import State


def head_dim(config: SimpleNamespace) -> int:
    return int(vars(config).get("head_dim") or config.hidden_size // config.num_attention_heads)


def attention(
    config: SimpleNamespace,
    weights: Weights,
    at: str,
    rope: Rope | None,
    *,
    scale: float | None = None,
    window: int | None = None,
    bias: bool = False,
    out_bias: bool = False,
    head_norms: tuple[Norm, Norm] | None = None,
) -> Attention:
    hidden, dim, q, kv = config.hidden_size, head_dim(config), config.num_attention_heads, config.num_key_value_heads
    own_q = times(weights.place.heads(q, "attention heads"), dim)
    own_kv = times(weights.place.heads(kv, "KV heads", copies=True), dim)
    rows = [Rows(f"{at}.q_proj", q * dim, own_q), *(Rows(f"{at}.{side}_proj", kv * dim, own_kv) for side in "kv")]
    return Attention(
        State("window" if window else "attention", kv, 2, dim, window),
        weights.by_outputs(rows, hidden, bias=bias),
        weights.by_inputs(f"{at}.o_proj", hidden, q * dim, own_q, bias=out_bias),
        dim**-0.5 if scale is None else scale,
        rope,
        head_norms,
    )


def mlp(
    weights: Weights, at: str, hidden: int, inner: int, activation: Activation = Activation.SWIGLU, *, bias: bool = False
) -> Mlp:
    own = weights.place.columns(inner)
    rows = [Rows(f"{at}.gate_proj", inner, own), Rows(f"{at}.up_proj", inner, own)]
    up = weights.by_outputs(rows, hidden, bias=bias, activation=activation)
    return Mlp(up, weights.by_inputs(f"{at}.down_proj", hidden, inner, own, bias=bias))


def decoder(
    config: SimpleNamespace,
    weights: Weights,
    layer: Callable[[int], list[Residual]],
    norm: Callable[[], Norm],
    max_positions: int,
    *,
    table: str = "embed_tokens",
) -> Decoder:
    """Calls `layer` for this stage's layers, and `norm` for the final norm if this stage has it."""
    place, vocab, hidden, count = weights.place, config.vocab_size, config.hidden_size, config.num_hidden_layers
    own, embedding, head = place.layers(count), None, None
    if own.start == 0:
        embedding = Embedding(weights.whole(table, vocab, hidden))
    if own.stop == count:
        name = "lm_head" if "lm_head.weight" in weights.checkpoint or not config.tie_word_embeddings else table
        head = Head(norm(), embedding.tokens if embedding and name == table else weights.whole(name, vocab, hidden))
    layers = {index: layer(index) for index in own}
    return Decoder(weights.kernels, place, embedding, layers, head, hidden, vocab, max_positions)
