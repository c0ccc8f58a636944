"""Nemotron-H: each layer is only one of Mamba-2, attention without positions, an MLP and a mixture of experts."""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.weights import Activation, Norm
from pdserve.layers.decoder import Decoder, ResidualBlock, Sublayer
from pdserve.models.builders.dense import assemble_decoder, build_attention, build_mlp
from pdserve.models.builders.hf_config import require
from pdserve.models.builders.moe import build_moe, sigmoid_topk_config
from pdserve.models.builders.ssm import build_mamba
from pdserve.models.builders.weights import WeightLoader

SHAPE_FIELDS = ("mamba_num_heads", "n_groups", "ssm_state_size", "mamba_head_dim", "conv_kernel")


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    require(config, "mamba_hidden_act", "silu", "swish")
    require(config, "mlp_hidden_act", "relu2")
    require(config, "attention_bias", False)
    require(config, "sliding_window", None)
    if not config.use_bias:  # which is what gives Mamba's projections a bias
        require(config, "mamba_proj_bias", False)
    config.head_dim = vars(config).get("attention_head_dim") or config.head_dim

    def norm(name: str) -> Norm:
        return weights.norm(name, config.hidden_size, config.layer_norm_epsilon)

    def mamba(prefix: str) -> Sublayer:
        return build_mamba(
            config,
            weights,
            prefix,
            eps=config.layer_norm_epsilon,
            bias=config.use_bias,
            conv_bias=config.use_conv_bias,
            out_bias=config.use_bias,
            shape_fields=SHAPE_FIELDS,
        )

    def mlp(prefix: str, size: int) -> Sublayer:
        return build_mlp(weights, prefix, config.hidden_size, size, Activation.RELU2, bias=config.mlp_bias)

    def routed_experts(prefix: str) -> Sublayer:
        require(config, "n_shared_experts", 1)
        if f"{prefix}.experts.0.up_proj.bias" in weights.checkpoint:
            raise StartupError("mlp_bias is not supported in routed experts")
        return build_moe(
            weights,
            prefix,
            config.hidden_size,
            config.moe_intermediate_size,
            config.n_routed_experts,
            sigmoid_topk_config(config, weights, prefix),
            Activation.RELU2,
            latent_size=config.moe_latent_size,
            latent_bias=config.mlp_bias,
        )

    def mixer(prefix: str, layer_type: str) -> tuple[Sublayer, ...]:
        if layer_type == "linear_attention":
            return (mamba(prefix),)
        if layer_type == "full_attention":
            return (build_attention(config, weights, prefix, rope=None),)
        if layer_type == "mlp":
            return (mlp(prefix, config.intermediate_size),)
        return routed_experts(prefix), mlp(f"{prefix}.shared_experts", config.moe_shared_expert_intermediate_size)

    def build_layer(index: int) -> list[ResidualBlock]:
        prefix = f"layers.{index}"
        return [ResidualBlock(norm(f"{prefix}.norm"), mixer(f"{prefix}.mixer", config.layers_block_type[index]))]

    max_positions = config.max_position_embeddings
    return assemble_decoder(
        config, weights, build_layer, lambda: norm("norm_f"), max_positions, embedding_name="embeddings"
    )
