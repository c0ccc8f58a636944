"""Loads a rank's shard of the drafter, and describes it to the leader."""

import json
from dataclasses import dataclass
from pathlib import Path

import xxhash

from pdserve.config import WorkerConfig
from pdserve.errors import StartupError
from pdserve.ipc.messages import DraftFiles
from pdserve.layers.model import Model
from pdserve.models.loader import LoadedModel, load_model
from pdserve.parallel.parallel_state import ParallelState
from pdserve.runner.commands import DrafterInfo
from pdserve.state.layout import StateSpec, precise_dtype


@dataclass(frozen=True)
class LoadedDrafter:
    """One rank's shard of a drafter."""

    model: Model
    info: DrafterInfo
    nbytes: int  # of this rank's weights


def load_drafter(config: WorkerConfig, files: DraftFiles, target: LoadedModel) -> LoadedDrafter | None:
    """This rank's shard of the drafter, or None on a pipeline stage before the last."""
    if not target.decoder.computes_logits:
        return None
    try:
        return _load_draft_model(config, files, target)
    except StartupError as error:
        raise StartupError(f"cannot load the {config.speculative_algorithm} drafter: {error}") from error


def _load_draft_model(config: WorkerConfig, files: DraftFiles, target: LoadedModel) -> LoadedDrafter:
    """A smaller model has all its layers on this stage, and shares no experts with other replicas."""
    kernels = target.decoder.kernels
    loaded = load_model(
        Path(files.folder),
        files.model_config,
        target.dtype,
        precise_dtype(target.pool_dtype),
        kernels,
        config.threads or 1,
        ParallelState(tp_group=target.decoder.parallel.tp_group),
        kernels.device,
        dummy=config.load_format == "dummy",
        quantization=config.speculative_draft_model_quantization,
    )
    model = loaded.decoder
    if any(spec.recurrent for spec, _ in model.state_specs()):
        raise StartupError(
            f"{files.model_config['model_type']} keeps recurrent state, which a wrong draft would spoil. "
            "Choose a --speculative-draft-model-path that has only attention, or use NGRAM."
        )
    settings = {"algorithm": config.speculative_algorithm, "quantization": loaded.quantization} | loaded.fingerprint
    info = DrafterInfo(
        state_specs=_numbered_on(model.state_specs(), target.decoder),
        digests=loaded.digests | _settings_digest(settings),
        max_positions=model.max_positions,
    )
    return LoadedDrafter(model, info, loaded.nbytes)


def _numbered_on(specs: list[tuple[StateSpec, int]], target: Model) -> list[tuple[StateSpec, int]]:
    """What a drafter keeps, as the pool knows it."""
    return [(spec.as_draft(), target.local_layers.stop + layer) for spec, layer in specs]


def _settings_digest(settings: dict[str, str | None]) -> dict[str, int]:
    """A digest in the form of a weight's, which is the same on every rank."""
    return {"settings whole": xxhash.xxh3_64_intdigest(json.dumps(settings, sort_keys=True).encode())}
