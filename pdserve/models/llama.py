"""Llama, and the families that differ from it by a switch: Mistral, Qwen2 and Qwen3."""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.interface import Activation
from pdserve.layers.decoder import Attention, Decoder, Mlp
from pdserve.layers.rope import Rope
from pdserve.models.checkpoint import Weights


def build(config: SimpleNamespace, weights: Weights) -> Decoder:
    if config.hidden_act not in ("silu", "swish"):
        raise StartupError(f"hidden_act {config.hidden_act!r} is not supported for {config.model_type}; silu is")
    if config.num_attention_heads % config.num_key_value_heads:
        raise StartupError("num_attention_heads must be a multiple of num_key_value_heads")
    family, options = config.model_type, vars(config)
    if options.get("rope_interleaved"):
        raise StartupError("rope_interleaved is not supported")
    hidden, inner, eps = config.hidden_size, config.intermediate_size, config.rms_norm_eps
    dim = options.get("head_dim") or hidden // config.num_attention_heads
    q, kv = config.num_attention_heads * dim, config.num_key_value_heads * dim
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    mlp_bias = family == "llama" and config.mlp_bias
    rope = Rope(weights.kernels, config.rope_parameters, dim, config.max_position_embeddings)

    def attention(layer: int) -> Attention:
        at = f"layers.{layer}.self_attn"
        windowed = family == "mistral" or (family != "llama" and config.layer_types[layer] == "sliding_attention")
        head_norms = None
        if family == "qwen3":
            head_norms = (weights.norm(f"{at}.q_norm", dim, eps), weights.norm(f"{at}.k_norm", dim, eps))
        parts = {f"{at}.q_proj": q, f"{at}.k_proj": kv, f"{at}.v_proj": kv}
        return Attention(
            norm=weights.norm(f"layers.{layer}.input_layernorm", hidden, eps),
            qkv=weights.linear(parts, hidden, bias=attention_bias or family == "qwen2"),
            out=weights.linear({f"{at}.o_proj": hidden}, q, bias=attention_bias),
            scale=dim**-0.5,
            window=config.sliding_window if windowed else None,
            head_norms=head_norms,
        )

    def mlp(layer: int) -> Mlp:
        at = f"layers.{layer}.mlp"
        parts = {f"{at}.gate_proj": inner, f"{at}.up_proj": inner}
        return Mlp(
            norm=weights.norm(f"layers.{layer}.post_attention_layernorm", hidden, eps),
            up=weights.linear(parts, hidden, bias=mlp_bias, activation=Activation.SWIGLU),
            down=weights.linear({f"{at}.down_proj": hidden}, inner, bias=mlp_bias),
        )

    # Largest first: packing a weight briefly holds it three times, which then fits in what is yet to load.
    embedding = weights.linear({"embed_tokens": config.vocab_size}, hidden)
    head = weights.head(embedding, tied=config.tie_word_embeddings)
    mlps = [mlp(layer) for layer in range(config.num_hidden_layers)]
    return Decoder(
        kernels=weights.kernels,
        embedding=embedding,
        head=head,
        positions=rope,
        blocks=[(attention(layer), mlp) for layer, mlp in enumerate(mlps)],
        norm=weights.norm("norm", hidden, eps),
        kv_heads=config.num_key_value_heads,
        head_dim=dim,
    )
