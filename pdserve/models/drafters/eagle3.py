"""Builds an EAGLE-3 head, from the layout of EAGLE's authors, SpecForge, ModelOpt or `speculators`."""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import msgspec
import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.kernels.weights import Norm, PackedWeight
from pdserve.layers.decoder import Decoder, ResidualBlock
from pdserve.layers.embedding import Embedding, LMHead, VocabShard
from pdserve.layers.heads import Eagle3Head
from pdserve.layers.rope import RotaryEmbedding
from pdserve.models.builders.dense import build_attention, build_mlp, build_rope
from pdserve.models.builders.hf_config import head_dim, sliding_window
from pdserve.models.builders.weights import WeightLoader
from pdserve.models.drafters.configs import Eagle3Config, not_eagle3
from pdserve.models.drafters.pickled import pickled_tensors
from pdserve.models.drafters.target import Target
from pdserve.models.loading.checkpoint import MODEL_PREFIX, Checkpoint, text_model_tensors
from pdserve.models.loading.folder import INDEX, PICKLED_WEIGHTS, WEIGHTS

OLD_NAMES = {
    "midlayer.": "layers.0.",
    "aux_norm_low.": "fc_norm.0.",
    "aux_norm_mid.": "fc_norm.1.",
    "aux_norm_high.": "fc_norm.2.",
}
FOR_TRAINING = re.compile(r"t2d$|verifier_(norm|lm_head)\.|.*rotary_emb\.inv_freq$")
LAYER_TENSOR = (
    r"(input_layernorm|post_attention_layernorm|self_attn\.[qk]_norm)\.weight"
    r"|(self_attn\.[qkvo]_proj|mlp\.(gate|up|down)_proj)\.(weight|bias)"
)
HIDDEN_NORM = "layers.0.hidden_norm"


def open_checkpoint(folder: Path, config: Eagle3Config) -> Checkpoint:
    """The head's tensors, under the names that `speculators` gives them. Any that would go unused is refused."""
    if (folder / WEIGHTS).exists() or (folder / INDEX).exists():
        stored = text_model_tensors(folder)
    elif (folder / PICKLED_WEIGHTS).exists():
        stored = pickled_tensors(folder / PICKLED_WEIGHTS)
    else:
        raise StartupError(f"{folder} has none of {WEIGHTS}, {INDEX} and {PICKLED_WEIGHTS}")
    tensors = {_usual_name(name): tensor for name, tensor in stored.items() if not FOR_TRAINING.match(name)}
    checkpoint = Checkpoint(folder, tensors=tensors)

    if "fc.weight" not in checkpoint:
        raise StartupError(
            f"{folder} has no EAGLE-3 head, since it lacks the tensor fc.weight. "
            "To draft with a whole model, use --speculative-algorithm STANDALONE."
        )
    if f"{HIDDEN_NORM}.weight" not in checkpoint:
        raise not_eagle3(folder, "its layer has no hidden_norm")
    known = _known_tensors(config)
    if unknown := [name for name in checkpoint.sizes if not known.fullmatch(name)]:
        raise StartupError(
            f"the head in {folder} has the tensor {unknown[0]}, which is no part of the EAGLE-3 head that its "
            "config.json describes"
        )
    return checkpoint


def build_eagle3(config: Eagle3Config, weights: WeightLoader, target: Target) -> Eagle3Head:
    """This rank's shard of the head. Its tensors tell whether it has biases and QK norms, since configs often err."""
    hidden_size = config.hidden_size
    feature_size = target.decoder.hidden_size
    num_features = len(config.feature_layers)
    layer_config = SimpleNamespace(**msgspec.structs.asdict(config))
    layer_config.num_key_value_heads = config.num_key_value_heads or config.num_attention_heads
    rope = build_rope(layer_config, weights, partial=True)

    def norm(name: str, size: int = hidden_size) -> Norm:
        return weights.norm(name, size, config.rms_norm_eps)

    embedding = _embedding(config, weights, target)
    draft_vocab_size = config.draft_vocab_size or config.vocab_size
    lm_head = LMHead(norm("norm"), _lm_head_weight(config, weights, target, embedding), draft_vocab_size)
    layers = {index: _build_layer(layer_config, weights, rope, index) for index in range(config.num_hidden_layers)}
    fc = weights.replicated("fc", hidden_size, num_features * feature_size, bias="fc.bias" in weights.checkpoint)
    feature_norms = None
    if config.fc_norm:
        feature_norms = tuple(norm(f"fc_norm.{index}", feature_size) for index in range(num_features))
    return Eagle3Head(
        decoder=Decoder(
            weights.kernels,
            weights.parallel,
            Embedding(embedding),
            layers,
            lm_head,
            hidden_size,
            draft_vocab_size,
            target.decoder.max_positions,
        ),
        embedding_norm=norm("layers.0.input_layernorm"),
        hidden_norm=norm(HIDDEN_NORM),
        feature_layers=config.feature_layers,
        target_token_ids=_target_token_ids(config, weights),
        fc=replace(fc, float32_output=True),
        feature_norms=feature_norms,
        input_norm=norm("input_norm", num_features * feature_size) if config.norm_before_fc else None,
        norm_before_residual=config.norm_before_residual,
        norm_output=config.norm_output,
    )


def _build_layer(
    config: SimpleNamespace, weights: WeightLoader, rope: RotaryEmbedding, index: int
) -> list[ResidualBlock]:
    """A layer of Llama. The first one's attention takes the embedding and the hidden state, which the head norms."""
    prefix = f"layers.{index}"
    hidden_size = config.hidden_size

    def norm(module: str, size: int = hidden_size) -> Norm:
        return weights.norm(f"{prefix}.{module}", size, config.rms_norm_eps)

    def has(tensor: str) -> bool:
        return f"{prefix}.{tensor}" in weights.checkpoint

    qk_norms = None
    if has("self_attn.q_norm.weight"):
        qk_norms = (norm("self_attn.q_norm", head_dim(config)), norm("self_attn.k_norm", head_dim(config)))
    attention = build_attention(
        config,
        weights,
        f"{prefix}.self_attn",
        rope,
        input_size=hidden_size if index else 2 * hidden_size,
        window=sliding_window(config, index) if config.layer_types else None,
        bias=has("self_attn.q_proj.bias"),
        out_bias=has("self_attn.o_proj.bias"),
        qk_norms=qk_norms,
    )
    mlp = build_mlp(weights, f"{prefix}.mlp", hidden_size, config.intermediate_size, bias=has("mlp.up_proj.bias"))
    return [
        ResidualBlock(norm("input_layernorm") if index else None, (attention,)),
        ResidualBlock(norm("post_attention_layernorm"), (mlp,)),
    ]


def _embedding(config: Eagle3Config, weights: WeightLoader, target: Target) -> VocabShard:
    """The head's own embedding, or else the target's, which serves only a head of the target's width."""
    if "embed_tokens.weight" in weights.checkpoint or config.hidden_size != target.decoder.hidden_size:
        return target.deduplicated(weights.vocab_parallel("embed_tokens", config.vocab_size, config.hidden_size))
    return target.embedding()


def _lm_head_weight(config: Eagle3Config, weights: WeightLoader, target: Target, embedding: VocabShard) -> PackedWeight:
    """The head's own LM head. One that has the target's whole vocabulary may do without."""
    vocab_size = config.draft_vocab_size or config.vocab_size
    if "lm_head.weight" not in weights.checkpoint and vocab_size == config.vocab_size:
        if config.tie_word_embeddings and "embed_tokens.weight" in weights.checkpoint:
            return weights.kernels.as_lm_head(embedding.weight)
        if config.hidden_size == target.decoder.hidden_size:
            return target.lm_head()
    return weights.kernels.as_lm_head(weights.vocab_parallel("lm_head", vocab_size, config.hidden_size).weight)


def _target_token_ids(config: Eagle3Config, weights: WeightLoader) -> Tensor | None:
    """The target's id of each of the head's tokens. `d2t` holds what to add to the head's id."""
    size = config.draft_vocab_size or config.vocab_size
    if size == config.vocab_size:
        return None
    token_ids = torch.arange(size, dtype=torch.int32)
    if isinstance(weights.checkpoint, Checkpoint):
        token_ids += weights.checkpoint.read_indices("d2t", (size,), config.vocab_size)
    if token_ids.max() >= config.vocab_size:
        raise StartupError(
            f"the head's d2t leads to the token {int(token_ids.max())}, beyond the model's {config.vocab_size}. "
            "It must hold offsets: the model's id of each token, less the head's."
        )
    return token_ids.to(weights.kernels.device)


def _usual_name(name: str) -> str:
    name = MODEL_PREFIX.sub("", name)
    for old, new in OLD_NAMES.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def _known_tensors(config: Eagle3Config) -> re.Pattern[str]:
    """The names of the tensors that a head with this config may have."""
    layers = "|".join(map(str, range(config.num_hidden_layers)))
    modules = ["embed_tokens", "lm_head", "norm", "fc", re.escape(HIDDEN_NORM)]
    if config.norm_before_fc:
        modules.append("input_norm")
    if config.fc_norm:
        modules.append(r"fc_norm\.\d+")
    return re.compile(rf"d2t|fc\.bias|({'|'.join(modules)})\.weight|layers\.({layers})\.({LAYER_TENSOR})")
