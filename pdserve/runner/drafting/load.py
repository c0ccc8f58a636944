"""Loads a rank's shard of the drafter, and describes it to the leader."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from pdserve.config import WorkerConfig
from pdserve.errors import StartupError
from pdserve.ipc.messages import DraftFiles
from pdserve.layers.decoder import Decoder
from pdserve.layers.model import Model
from pdserve.models.drafters.configs import check_draft_head
from pdserve.models.drafters.loader import LoadedHead, load_draft_head
from pdserve.models.loader import LoadedModel, load_model
from pdserve.parallel.parallel_state import ParallelState
from pdserve.runner.commands import DrafterInfo
from pdserve.runner.drafting.hidden_states import hidden_states_spec
from pdserve.state.layout import StateSpec, precise_dtype


@dataclass(frozen=True)
class LoadedDrafter:
    """One rank's shard of a drafter, and what the leader is told of it."""

    model: LoadedModel | LoadedHead
    info: DrafterInfo


def with_features(
    config: WorkerConfig, files: DraftFiles, target: LoadedModel, target_config: dict[str, Any]
) -> LoadedModel:
    """The target, set to give the features that a head reads, if the drafter is one. It is for every pipeline stage."""
    algorithm = config.speculative_algorithm
    if algorithm == "STANDALONE":
        return target
    decoder = target.decoder
    if not isinstance(decoder, Decoder) or decoder.residual_streams > 1:
        cause = "has several residual streams" if isinstance(decoder, Decoder) else "runs on transformers' layers"
        raise StartupError(
            f"{algorithm} cannot read the hidden states of {target_config['model_type']}, which {cause}. "
            "Use --speculative-algorithm STANDALONE or NGRAM."
        )
    feature_layers = check_draft_head(algorithm, target_config, _folder(files))
    return replace(target, decoder=replace(decoder, feature_layers=feature_layers))


def load_drafter(
    config: WorkerConfig, files: DraftFiles, target: LoadedModel, target_folder: Path, target_config: dict[str, Any]
) -> LoadedDrafter | None:
    """This rank's shard of the drafter, or None on a pipeline stage before the last."""
    if not target.decoder.computes_logits:
        return None
    target = replace(target, pool_dtype=precise_dtype(target.pool_dtype))  # as `StateSpec.as_draft` has it
    try:
        if config.speculative_algorithm == "STANDALONE":
            return _load_draft_model(config, files, target)
        return _load_head(config, files, target, target_folder, target_config)
    except StartupError as error:
        raise StartupError(f"cannot load the {config.speculative_algorithm} drafter: {error}") from error


def _load_draft_model(config: WorkerConfig, files: DraftFiles, target: LoadedModel) -> LoadedDrafter:
    """A smaller model has all its layers on this stage, and shares no experts with other replicas."""
    assert files.folder is not None
    kernels = target.decoder.kernels
    loaded = load_model(
        Path(files.folder),
        files.model_config,
        target.dtype,
        target.pool_dtype,
        kernels,
        config.threads or 1,
        ParallelState(tp_group=target.decoder.parallel.tp_group),
        kernels.device,
        dummy=config.load_format == "dummy",
        quantization=config.speculative_draft_model_quantization,
        quantization_flag="--speculative-draft-model-quantization",
    )
    specs = loaded.decoder.state_specs()
    if any(spec.recurrent for spec, _ in specs):
        raise StartupError(
            f"{files.model_config['model_type']} keeps recurrent state, which a wrong draft would spoil. "
            "Choose a --speculative-draft-model-path that has only attention, or use NGRAM."
        )
    digests = loaded.digests | _digest_of_kind(config, loaded.quantization, loaded.fingerprint)
    return LoadedDrafter(
        loaded, DrafterInfo(_numbered_on(specs, target.decoder), digests, loaded.decoder.max_positions)
    )


def _load_head(
    config: WorkerConfig, files: DraftFiles, target: LoadedModel, target_folder: Path, target_config: dict[str, Any]
) -> LoadedDrafter:
    loaded = load_draft_head(
        config.speculative_algorithm,
        target,
        target_folder,
        target_config,
        _folder(files),
        quantization=config.speculative_draft_model_quantization,
        dummy=config.load_format == "dummy",
    )
    specs = [*loaded.head.state_specs(), hidden_states_spec(loaded.head)]
    digests = loaded.digests | _digest_of_kind(config, loaded.quantization, {})
    return LoadedDrafter(loaded, DrafterInfo(_numbered_on(specs, target.decoder), digests))


def _folder(files: DraftFiles) -> Path | None:
    return None if files.folder is None else Path(files.folder)


def _numbered_on(specs: list[tuple[StateSpec, int]], target: Model) -> list[tuple[StateSpec, int]]:
    """What a drafter keeps, as the pool knows it."""
    return [(spec.as_draft(), target.local_layers.stop + layer) for spec, layer in specs]


def _digest_of_kind(config: WorkerConfig, quantization: str | None, fingerprint: dict[str, str]) -> dict[str, int]:
    """A digest of what changes a drafter's state besides its weights, in the form of a weight's."""
    described = json.dumps([config.speculative_algorithm, quantization, fingerprint], sort_keys=True)
    return {"config ": xxhash.xxh3_64_intdigest(described.encode())}
