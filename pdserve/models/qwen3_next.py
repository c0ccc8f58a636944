"""Qwen3-Next: gated delta nets beside gated attention, and experts beside a gated MLP."""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.interface import Norm
from pdserve.kernels.moe import TopKConfig
from pdserve.layers.decoder import Decoder, ResidualBlock, Sublayer
from pdserve.layers.moe import SigmoidGated
from pdserve.layers.rope import RotaryEmbedding
from pdserve.models.builders import dense, ssm
from pdserve.models.builders.moe import build_moe
from pdserve.models.builders.weights import WeightLoader


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    dense.require(config, "hidden_act", "silu", "swish")
    dense.require(config, "use_sliding_window", False)
    hidden, dim, bias = config.hidden_size, config.head_dim, config.attention_bias
    if config.decoder_sparse_step < 1:
        raise StartupError(f"decoder_sparse_step must be at least 1, not {config.decoder_sparse_step}")
    rope = RotaryEmbedding(weights.kernels, config.rope_parameters, dim, config.max_position_embeddings, partial=True)

    def norm(name: str, width: int = hidden) -> Norm:
        return weights.norm(name, width, config.rms_norm_eps, plus=1.0)

    def mixer(at: str, kind: str) -> Sublayer:
        if kind == "linear_attention":
            return ssm.build_gated_delta_net(config, weights, f"{at}.linear_attn")
        if kind != "full_attention":
            raise StartupError(f"{kind!r} in layer_types is not supported for {config.model_type}")
        at = f"{at}.self_attn"
        norms = (norm(f"{at}.q_norm", dim), norm(f"{at}.k_norm", dim))
        return dense.build_attention(config, weights, at, rope, bias=bias, out_bias=bias, head_norms=norms, gated=True)

    def mlps(at: str, index: int) -> tuple[Sublayer, ...]:
        if not config.num_experts or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            return (dense.build_mlp(weights, at, hidden, config.intermediate_size),)
        routing = TopKConfig(config.num_experts_per_tok, config.norm_topk_prob)
        shared = dense.build_mlp(weights, f"{at}.shared_expert", hidden, config.shared_expert_intermediate_size)
        return (
            build_moe(weights, at, hidden, config.moe_intermediate_size, config.num_experts, routing),
            SigmoidGated(shared, weights.replicated(f"{at}.shared_expert_gate", 1, hidden)),
        )

    def layer(index: int) -> list[ResidualBlock]:
        at = f"layers.{index}"
        return [
            ResidualBlock(norm(f"{at}.input_layernorm"), (mixer(at, config.layer_types[index]),)),
            ResidualBlock(norm(f"{at}.post_attention_layernorm"), mlps(f"{at}.mlp", index)),
        ]

    return dense.build_decoder(config, weights, layer, lambda: norm("norm"), rope.max_positions)
