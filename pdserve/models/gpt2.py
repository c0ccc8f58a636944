"""GPT-2: learned positions, layer norms, and weights that are stored transposed, as (in_features, out_features)."""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.weights import Activation, Norm, PackedWeight
from pdserve.layers.attention import Attention
from pdserve.layers.decoder import Decoder, ResidualBlock
from pdserve.layers.mlp import MLP
from pdserve.models.builders.dense import assemble_decoder
from pdserve.models.builders.weights import OutputShard, WeightLoader, head_range
from pdserve.state.layout import StateSpec


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    if config.activation_function not in ("gelu_new", "gelu_pytorch_tanh"):
        raise StartupError(f"activation_function {config.activation_function!r} is not supported; gelu_new is")
    if config.add_cross_attention:
        raise StartupError("add_cross_attention is not supported")
    if config.n_embd % config.n_head:
        raise StartupError(f"n_embd ({config.n_embd}) must be a multiple of n_head ({config.n_head})")
    hidden_size = config.n_embd
    intermediate_size = config.n_inner or 4 * hidden_size
    dim = hidden_size // config.n_head
    heads = weights.parallel.local_heads(config.n_head, "attention heads")
    scale = dim**-0.5 if config.scale_attn_weights else 1.0

    def norm(name: str) -> Norm:
        return weights.norm(name, hidden_size, config.layer_norm_epsilon, center=True)

    def column_parallel(
        module: str, out_features: int, shards: list[range], activation: Activation = Activation.NONE
    ) -> PackedWeight:
        outputs = [OutputShard(module, out_features, shard) for shard in shards]
        return weights.column_parallel(outputs, hidden_size, bias=True, activation=activation, transposed=True)

    def row_parallel(module: str, in_features: int, shard: range) -> PackedWeight:
        return weights.row_parallel(module, hidden_size, in_features, shard, bias=True, transposed=True)

    def build_layer(index: int) -> list[ResidualBlock]:
        prefix = f"h.{index}"
        qkv_shards = [head_range(heads, dim, offset) for offset in (0, hidden_size, 2 * hidden_size)]
        attention = Attention(
            state_spec=StateSpec("attention", config.n_head, 2, dim),
            qkv_proj=column_parallel(f"{prefix}.attn.c_attn", 3 * hidden_size, qkv_shards),
            o_proj=row_parallel(f"{prefix}.attn.c_proj", hidden_size, head_range(heads, dim)),
            scale=scale / (index + 1) if config.scale_attn_by_inverse_layer_idx else scale,
            kv_scales=weights.checkpoint.kv_scales(f"{prefix}.attn"),
        )
        mlp_shard = weights.mlp_shard(f"{prefix}.mlp.c_proj", intermediate_size)
        mlp = MLP(
            up_proj=column_parallel(f"{prefix}.mlp.c_fc", intermediate_size, [mlp_shard], Activation.GELU_TANH),
            down_proj=row_parallel(f"{prefix}.mlp.c_proj", intermediate_size, mlp_shard),
        )
        return [ResidualBlock(norm(f"{prefix}.ln_1"), (attention,)), ResidualBlock(norm(f"{prefix}.ln_2"), (mlp,))]

    usual_names = {"hidden_size": hidden_size, "num_hidden_layers": config.n_layer}
    return assemble_decoder(
        SimpleNamespace(**vars(config) | usual_names),
        weights,
        build_layer,
        lambda: norm("ln_f"),
        config.n_positions,
        embedding_name="wte",
        position_embedding_name="wpe",
    )
