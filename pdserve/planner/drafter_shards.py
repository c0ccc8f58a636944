"""Builds a drafter on the meta device, for an estimate of what it asks of a GPU."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pdserve.config import WorkerConfig
from pdserve.ipc.messages import DraftFiles
from pdserve.layers.decoder import Decoder
from pdserve.layers.heads import Head
from pdserve.models.drafters.loader import load_draft_head
from pdserve.models.loader import LoadedModel, build_on_meta
from pdserve.planner.weight_costs import WeightCosts
from pdserve.state.layout import StateSpec


class DrafterShard(NamedTuple):
    """One rank's part of a drafter. It lies on the last pipeline stage."""

    weights: WeightCosts  # whose `nbytes` leave out what it shares with the target
    num_layers: int
    state_specs: list[tuple[StateSpec, int]]  # as the pool knows them


def build_drafter_shard(
    config: WorkerConfig, files: DraftFiles, target: Decoder, folder: Path, model_config: dict[str, Any], dtype: str
) -> DrafterShard:
    """`target` is the same rank's shard of the model in `folder`, from `build_on_meta`."""
    quantization = config.speculative_draft_model_quantization
    draft_folder = None if files.folder is None else Path(files.folder)
    if config.speculative_algorithm == "STANDALONE":
        assert draft_folder is not None
        torch_dtype = getattr(torch, dtype)
        decoder = build_on_meta(draft_folder, files.model_config, torch_dtype, quantization, target.parallel)
        weights = WeightCosts.of(decoder)
    else:
        loaded = load_draft_head(
            config.speculative_algorithm,
            LoadedModel(target, dtype, config.quantization, dtype, {}, {}, 0),
            folder,
            model_config,
            draft_folder,
            quantization=quantization,
            dummy=True,
        )
        assert isinstance(loaded.head, Head)
        decoder = loaded.head.decoder
        weights = replace(WeightCosts.of(decoder), nbytes=loaded.nbytes)
    specs = [(spec.as_draft(), target.local_layers.stop + layer) for spec, layer in decoder.state_specs()]
    return DrafterShard(weights, len(decoder.local_layers), specs)
