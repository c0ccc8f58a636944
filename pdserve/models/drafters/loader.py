"""Loads one rank's shard of a draft head, for --speculative-algorithm EAGLE3 or NEXTN."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
import xxhash
from torch import Tensor

from pdserve.layers.draft_head import DraftHead
from pdserve.layers.heads import Eagle3Head, MTPHead
from pdserve.layers.model import find_parts
from pdserve.models.builders.weights import WeightLoader
from pdserve.models.drafters import eagle3, mtp
from pdserve.models.drafters.configs import check_draft_head, read_eagle3_config
from pdserve.models.drafters.target import Target
from pdserve.models.loader import LoadedModel
from pdserve.models.loading.checkpoint import Checkpoint
from pdserve.models.loading.dummy import DummyCheckpoint
from pdserve.models.loading.progress import load_progress
from pdserve.models.loading.quantization_flag import online_method
from pdserve.models.loading.range_checks import check_pool_range
from pdserve.models.quantization.online import bytes_per_weight
from pdserve.parallel.parallel_state import ParallelState

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedHead:
    """One rank's shard of a draft head, and what two workers compare to be sure that they draft with the same one."""

    head: DraftHead
    quantization: str | None  # the method that it was quantized with as it loaded, or its checkpoint's format
    digests: dict[str, int]  # of its settings and of this rank's weights, for `weights_digest`
    nbytes: int  # of this rank's weights, less those that it shares with the target


class _Source(NamedTuple):
    """A head that has been found and checked, but not yet read."""

    checkpoint: Checkpoint | DummyCheckpoint
    build: Callable[[WeightLoader, Target], Eagle3Head | MTPHead]
    settings: object  # whatever changes its results, besides its weights and the target
    name_prefix: str = ""  # of its tensors, which is left out of the digests since an exported layer is renamed


def load_draft_head(
    algorithm: str,
    target_model: LoadedModel,
    target_folder: Path,
    target_config: dict[str, Any],
    folder: Path | None = None,
    *,
    quantization: str | None = None,
    dummy: bool = False,
) -> LoadedHead:
    """Reads this rank's weights of the head. Every rank of the last pipeline stage calls it, and no other.

    The head takes the target's kernels, parallel state and types, of which the KV cache's must not be FP8.
    `folder` is that of --speculative-draft-model-path, without which NEXTN reads the target's. `quantization` is
    --speculative-draft-model-quantization. `check_draft_head` gives the other stages the head's `feature_layers`.
    """
    check_draft_head(algorithm, target_config, folder)
    target = Target(target_model, target_folder, target_config, dummy)
    open_source = _open_mtp if algorithm == "NEXTN" else _open_eagle3
    source = open_source(folder or target_folder, target)

    checkpoint = source.checkpoint
    kernels = target_model.decoder.kernels
    parallel = target_model.decoder.parallel
    dtype = getattr(torch, target_model.dtype)
    method = online_method(checkpoint.quant_config, quantization, "--speculative-draft-model-quantization")
    quantized_as = checkpoint.quant_config.name if checkpoint.quant_config else method
    least_bytes = _least_bytes(checkpoint, dtype, method, parallel)
    with load_progress(least_bytes, quantized_as or target_model.dtype, kernels.device) as on_read:
        head = source.build(WeightLoader(checkpoint, kernels, dtype, parallel, on_read, method), target)
    if not dummy:
        check_pool_range(head.decoder, getattr(torch, target_model.pool_dtype))

    digests = {key.removeprefix(source.name_prefix): value for key, value in checkpoint.digests.items()}
    digests["settings "] = xxhash.xxh3_64_intdigest(msgspec.json.encode(source.settings, order="sorted"))
    return LoadedHead(head, quantized_as, digests, _own_bytes(head, target_model))


def _open_eagle3(folder: Path, target: Target) -> _Source:
    config = read_eagle3_config(folder, target.config)
    log.info("the EAGLE-3 head reads the inputs of the layers %s", list(config.feature_layers))
    build = partial(eagle3.build_eagle3, config)
    if target.dummy:
        return _Source(DummyCheckpoint(target.decoder.kernels.device, folder), build, config)
    return _Source(eagle3.open_checkpoint(folder, config), build, config)


def _open_mtp(folder: Path, target: Target) -> _Source:
    checkpoint: Checkpoint | DummyCheckpoint
    if target.dummy:
        checkpoint = DummyCheckpoint(target.decoder.kernels.device, folder)
        names = mtp.mtp_names(target.config)
    else:
        checkpoint, names = mtp.open_checkpoint(folder, target.config)
    return _Source(checkpoint, partial(mtp.build_mtp, names), None, f"{names.root}.")


def _least_bytes(
    checkpoint: Checkpoint | DummyCheckpoint, dtype: torch.dtype, method: str | None, parallel: ParallelState
) -> int:
    """A low estimate of this rank's bytes, as if every tensor were split over all the ranks."""
    if isinstance(checkpoint, DummyCheckpoint):
        return 0
    if method is None:
        total = sum(checkpoint.nbytes(name, dtype) for name in checkpoint.sizes)
    else:
        total = int(sum(checkpoint.sizes.values()) * bytes_per_weight(method, False))
    return total // (parallel.tp_group.size * parallel.dp_group.size)


def _own_bytes(head: Eagle3Head | MTPHead, target_model: LoadedModel) -> int:
    shared = {id(tensor) for tensor in find_parts(target_model.decoder.weights, Tensor)}
    tensors = find_parts([head, head.decoder.weights], Tensor)  # only `weights` leads into the layers
    return sum({id(each): each.nbytes for each in tensors if id(each) not in shared}.values())
