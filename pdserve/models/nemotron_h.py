"""Nemotron-H: each layer is only one of Mamba-2, attention without positions, an MLP and experts."""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.interface import Activation, Norm
from pdserve.layers.decoder import Decoder, ResidualBlock, Sublayer
from pdserve.models.builders import dense, ssm
from pdserve.models.builders.moe import build_moe, sigmoid_topk_config
from pdserve.models.builders.weights import WeightLoader

FIELDS = ("mamba_num_heads", "n_groups", "ssm_state_size", "mamba_head_dim", "conv_kernel")


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    dense.require(config, "mamba_hidden_act", "silu", "swish")
    dense.require(config, "mlp_hidden_act", "relu2")
    dense.require(config, "attention_bias", False)
    dense.require(config, "sliding_window", None)
    if not config.use_bias:  # which is what gives Mamba's projections a bias
        dense.require(config, "mamba_proj_bias", False)
    kinds, hidden, eps, bias = config.layers_block_type, config.hidden_size, config.layer_norm_epsilon, config.use_bias
    config.head_dim = vars(config).get("attention_head_dim") or config.head_dim

    def norm(name: str) -> Norm:
        return weights.norm(name, hidden, eps)

    def mlp(at: str, inner: int) -> Sublayer:
        return dense.build_mlp(weights, at, hidden, inner, Activation.RELU2, bias=config.mlp_bias)

    def mixer(at: str, kind: str) -> tuple[Sublayer, ...]:
        if kind == "linear_attention":
            biases = {"bias": bias, "conv_bias": config.use_conv_bias, "out_bias": bias}
            return (ssm.build_mamba(config, weights, at, eps=eps, fields=FIELDS, **biases),)
        if kind == "full_attention":
            return (dense.build_attention(config, weights, at, None),)
        if kind == "mlp":
            return (mlp(at, config.intermediate_size),)
        dense.require(config, "n_shared_experts", 1)
        if f"{at}.experts.0.up_proj.bias" in weights.checkpoint:
            raise StartupError("mlp_bias is not supported in routed experts")
        shape = (
            hidden,
            config.moe_intermediate_size,
            config.n_routed_experts,
            sigmoid_topk_config(config, weights, at),
        )
        routed = build_moe(
            weights, at, *shape, Activation.RELU2, latent=config.moe_latent_size, latent_bias=config.mlp_bias
        )
        return routed, mlp(f"{at}.shared_experts", config.moe_shared_expert_intermediate_size)

    def layer(index: int) -> list[ResidualBlock]:
        return [ResidualBlock(norm(f"layers.{index}.norm"), mixer(f"layers.{index}.mixer", kinds[index]))]

    longest = config.max_position_embeddings
    return dense.build_decoder(config, weights, layer, lambda: norm("norm_f"), longest, table="embeddings")
