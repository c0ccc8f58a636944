"""Qwen3-Next: gated delta nets beside gated attention, and experts beside a gated MLP."""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.experts import Routing
from pdserve.kernels.interface import Norm
from pdserve.layers.decoder import Decoder, Part, Residual
from pdserve.layers.experts import Gated
from pdserve.layers.rope import Rope
from pdserve.models import parts, recurrent
from pdserve.models.experts import experts
from pdserve.models.weights import Weights


def build(config: SimpleNamespace, weights: Weights) -> Decoder:
    parts.require(config, "hidden_act", "silu", "swish")
    parts.require(config, "use_sliding_window", False)
    hidden, dim, bias = config.hidden_size, config.head_dim, config.attention_bias
    if config.decoder_sparse_step < 1:
        raise StartupError(f"decoder_sparse_step must be at least 1, not {config.decoder_sparse_step}")
    rope = Rope(weights.kernels, config.rope_parameters, dim, config.max_position_embeddings, partial=True)

    def norm(name: str, width: int = hidden) -> Norm:
        return weights.norm(name, width, config.rms_norm_eps, plus=1.0)

    def mixer(at: str, kind: str) -> Part:
        if kind == "linear_attention":
            return recurrent.delta_net(config, weights, f"{at}.linear_attn")
        if kind != "full_attention":
            raise StartupError(f"{kind!r} in layer_types is not supported for {config.model_type}")
        at = f"{at}.self_attn"
        norms = (norm(f"{at}.q_norm", dim), norm(f"{at}.k_norm", dim))
        return parts.attention(config, weights, at, rope, bias=bias, out_bias=bias, head_norms=norms, gated=True)

    def mlps(at: str, index: int) -> tuple[Part, ...]:
        if not config.num_experts or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            return (parts.mlp(weights, at, hidden, config.intermediate_size),)
        routing = Routing(config.num_experts_per_tok, config.norm_topk_prob)
        shared = parts.mlp(weights, f"{at}.shared_expert", hidden, config.shared_expert_intermediate_size)
        return (
            experts(weights, at, hidden, config.moe_intermediate_size, config.num_experts, routing),
            Gated(shared, weights.whole(f"{at}.shared_expert_gate", 1, hidden)),
        )

    def layer(index: int) -> list[Residual]:
        at = f"layers.{index}"
        return [
            Residual(norm(f"{at}.input_layernorm"), (mixer(at, config.layer_types[index]),)),
            Residual(norm(f"{at}.post_attention_layernorm"), mlps(f"{at}.mlp", index)),
        ]

    return parts.decoder(config, weights, layer, lambda: norm("norm"), rope.max_positions)
