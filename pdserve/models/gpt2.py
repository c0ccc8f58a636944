"""GPT-2: learned positions, layer norms, and weights stored as (inputs, outputs)."""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.interface import Activation, Norm, Packed
from pdserve.layers.decoder import Attention, Decoder, Mlp
from pdserve.models.checkpoint import Weights


def build(config: SimpleNamespace, weights: Weights) -> Decoder:
    if config.activation_function not in ("gelu_new", "gelu_pytorch_tanh"):
        raise StartupError(f"activation_function {config.activation_function!r} is not supported; gelu_new is")
    if config.add_cross_attention:
        raise StartupError("add_cross_attention is not supported")
    hidden, inner, dim = config.n_embd, config.n_inner or 4 * config.n_embd, config.n_embd // config.n_head
    scale = dim**-0.5 if config.scale_attn_weights else 1.0

    def norm(name: str) -> Norm:
        return weights.norm(name, hidden, config.layer_norm_epsilon, center=True)

    def linear(name: str, depth: int, width: int, activation: Activation = Activation.NONE) -> Packed:
        return weights.linear({name: width}, depth, bias=True, activation=activation, transposed=True)

    def block(layer: int) -> tuple[Attention, Mlp]:
        at = f"h.{layer}"
        attention = Attention(
            norm=norm(f"{at}.ln_1"),
            qkv=linear(f"{at}.attn.c_attn", hidden, 3 * hidden),
            out=linear(f"{at}.attn.c_proj", hidden, hidden),
            scale=scale / (layer + 1) if config.scale_attn_by_inverse_layer_idx else scale,
        )
        up = linear(f"{at}.mlp.c_fc", hidden, inner, Activation.GELU_TANH)
        return attention, Mlp(norm(f"{at}.ln_2"), up, linear(f"{at}.mlp.c_proj", inner, hidden))

    embedding = weights.linear({"wte": config.vocab_size}, hidden)
    return Decoder(
        kernels=weights.kernels,
        embedding=embedding,
        head=weights.head(embedding, tied=config.tie_word_embeddings),
        positions=weights.linear({"wpe": config.n_positions}, hidden),
        blocks=[block(layer) for layer in range(config.n_layer)],
        norm=norm("ln_f"),
        kv_heads=config.n_head,
        head_dim=dim,
    )
