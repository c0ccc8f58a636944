"""Builds a head from a checkpoint's first multi-token prediction (MTP) layer, which then drafts every token.

The family builds the layer itself, in its `build_mtp_layer`. Like SGLang, the head takes the target's embedding and LM
head, and leaves any copies of them in the layer unread.
"""

import importlib
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from pdserve.kernels.weights import Norm
from pdserve.layers.decoder import Decoder
from pdserve.layers.embedding import Embedding, LMHead
from pdserve.layers.heads import MTPHead
from pdserve.models.builders.weights import WeightLoader
from pdserve.models.drafters.configs import no_mtp_layer
from pdserve.models.drafters.target import Target
from pdserve.models.loading.checkpoint import Checkpoint, text_model_tensors
from pdserve.models.registry import FAMILIES

DEEPSEEK_LAYER = re.compile(r"layers\.(\d+)\.enorm\.weight")
SHARED_WITH_TARGET = re.compile(r"\.(embed_tokens|shared_head\.head)\.")


class MTPNames(NamedTuple):
    """The names of an MTP layer's modules in a checkpoint."""

    root: str  # which holds all the others
    layer: str
    embedding_norm: str
    hidden_norm: str
    eh_proj: str
    final_norm: str
    norm_offset: float = 0.0  # see `WeightLoader.norm`


QWEN_NAMES = MTPNames(
    "mtp", "mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm", 1.0
)


def mtp_names(config: dict[str, Any], layer: int | None = None) -> MTPNames:
    """Qwen has a module apart. DeepSeek and GLM have one more `layer`, which by default follows the model's last."""
    if FAMILIES[config["model_type"]] == "qwen3_next":
        return QWEN_NAMES
    root = f"layers.{config['num_hidden_layers'] if layer is None else layer}"
    return MTPNames(root, root, f"{root}.enorm", f"{root}.hnorm", f"{root}.eh_proj", f"{root}.shared_head.norm")


def open_checkpoint(folder: Path, config: dict[str, Any]) -> tuple[Checkpoint, MTPNames]:
    """The MTP layer's tensors, and their names. In a folder that SGLang's script has exported, it is the layer 0."""
    stored = text_model_tensors(folder)
    layers = [int(found[1]) for found in map(DEEPSEEK_LAYER.fullmatch, stored) if found]
    names = mtp_names(config, min(layers, default=None))
    if f"{names.embedding_norm}.weight" not in stored:
        raise no_mtp_layer(folder, f"it lacks the tensor {names.embedding_norm}.weight")
    tensors = {
        name: tensor
        for name, tensor in stored.items()
        if name.startswith(f"{names.root}.") and not SHARED_WITH_TARGET.search(name)
    }
    return Checkpoint(folder, tensors=tensors), names


def build_mtp(names: MTPNames, weights: WeightLoader, target: Target) -> MTPHead:
    """This rank's shard of the head, whose sizes are all the target's."""
    config = SimpleNamespace(**target.config)
    hidden_size = config.hidden_size
    family = importlib.import_module(f"pdserve.models.{FAMILIES[config.model_type]}")

    def norm(name: str) -> Norm:
        return weights.norm(name, hidden_size, config.rms_norm_eps, weight_offset=names.norm_offset)

    return MTPHead(
        decoder=Decoder(
            weights.kernels,
            weights.parallel,
            Embedding(target.embedding()),
            {0: family.build_mtp_layer(config, weights, names.layer)},
            LMHead(norm(names.final_norm), target.lm_head(), config.vocab_size),
            hidden_size,
            config.vocab_size,
            target.decoder.max_positions,
        ),
        embedding_norm=norm(names.embedding_norm),
        hidden_norm=norm(names.hidden_norm),
        eh_proj=replace(weights.replicated(names.eh_proj, hidden_size, 2 * hidden_size), float32_output=True),
    )
