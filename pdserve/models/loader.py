"""Loads one rank's shard of a model: chooses the types and the kernel set, and whose layers to build."""

import importlib
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from pdserve.kernels.choice import choose_kernels
from pdserve.kernels.interface import Kernels
from pdserve.layers.decoder import Decoder
from pdserve.layers.model import Model
from pdserve.models.builders.weights import WeightLoader
from pdserve.models.loading.checkpoint import Checkpoint
from pdserve.models.loading.dummy import DummyCheckpoint
from pdserve.models.loading.fp8_cache import with_fp8_cache
from pdserve.models.loading.meta_kernels import MetaKernels
from pdserve.models.loading.model_impl import FINGERPRINT_KEY, resolve_model_impl
from pdserve.models.loading.progress import load_progress
from pdserve.models.loading.quantization_flag import online_method
from pdserve.models.loading.range_checks import check_pool_range
from pdserve.models.loading.size_estimate import estimate_bytes, weight_bytes
from pdserve.models.registry import FAMILIES
from pdserve.parallel.parallel_state import ParallelState

log = logging.getLogger(__name__)

INERT_FIELDS = {"_name_or_path", "architectures", "auto_map", "dtype", "transformers_version", "use_cache"}
"""The fields of config.json that change no answer, and so are left out of the fingerprint."""


@dataclass(frozen=True)
class LoadedModel:
    """One rank's shard of a model, and what two workers compare to be sure that they serve the same one."""

    decoder: Model
    dtype: str  # of the weights that are not quantized
    quantization: str | None  # the method of --quantization, or the name of the checkpoint's format
    pool_dtype: str  # of the KV cache
    fingerprint: dict[str, str]  # of the config
    digests: dict[str, int]  # of this rank's weights, for `weights_digest`
    nbytes: int  # of this rank's weights


def load_model(
    folder: Path,
    config: dict[str, Any],
    dtype: str,
    pool_dtype: str,
    kernel_set: str | Kernels,
    threads: int,
    parallel: ParallelState,
    device: torch.device = Kernels.device,
    *,
    dummy: bool = False,
    quantization: str | None = None,
    quantization_flag: str = "--quantization",
    model_impl: str = "auto",
) -> LoadedModel:
    """Reads this rank's weights from `folder`, or with `dummy` makes up random ones.

    `config` comes from `read_config`. The next three are --dtype, --kv-cache-dtype and --attention-backend.
    A drafter is given the target's `Kernels` instead, whose threads it then shares.
    """
    implementation = resolve_model_impl(config["model_type"], model_impl)
    checkpoint: Checkpoint | DummyCheckpoint
    if dummy:
        checkpoint = DummyCheckpoint(device, folder)
    else:
        num_layers = config.get("n_layer") or config["num_hidden_layers"]
        checkpoint = Checkpoint(folder, num_layers=num_layers, fp8_cache=pool_dtype == "fp8")
    method = online_method(checkpoint.quant_config, quantization, quantization_flag)
    quantized_as = checkpoint.quant_config.name if checkpoint.quant_config else method
    if dtype == "auto":
        dtype = checkpoint.dtype
    pool_dtype = pool_type(dtype, pool_dtype)
    torch_dtype = getattr(torch, dtype)
    torch_pool_dtype = getattr(torch, pool_dtype)
    if isinstance(kernel_set, Kernels):
        kernels = kernel_set
    else:
        kernels = choose_kernels(kernel_set, threads, torch_dtype, torch_pool_dtype, device)

    if dummy:
        log.warning("the weights are random, so answers are meaningless")

    @contextmanager
    def loading(estimate_dummy_bytes: Callable[[], int]) -> Iterator[WeightLoader]:
        if isinstance(checkpoint, DummyCheckpoint):
            total_bytes = estimate_dummy_bytes()
        else:
            total_bytes = estimate_bytes(checkpoint, config, parallel, torch_dtype, method)
        with load_progress(total_bytes, quantized_as or dtype, device) as on_read:
            yield WeightLoader(checkpoint, kernels, torch_dtype, parallel, on_read, method)

    fingerprint = {FINGERPRINT_KEY: str(implementation)} | _config_fingerprint(config)
    decoder: Model
    if implementation == "transformers":
        from pdserve.models.generic import build as generic  # which imports transformers

        skeleton = generic.prepare(config, parallel)
        with loading(lambda: generic.least_bytes(skeleton, torch_dtype, bool(quantized_as), parallel)) as weights:
            decoder = generic.build(skeleton, weights, torch_pool_dtype)
        fingerprint["transformers version"] = generic.VERSION
    else:
        with loading(
            lambda: weight_bytes(build_on_meta(folder, config, torch_dtype, quantization, parallel))
        ) as weights:
            family_decoder = build_decoder(config, weights)
        decoder = family_decoder if dummy else _fit_to_pool(family_decoder, torch_pool_dtype)
    return LoadedModel(decoder, dtype, quantized_as, pool_dtype, fingerprint, checkpoint.digests, weight_bytes(decoder))


def _config_fingerprint(config: dict[str, Any]) -> dict[str, str]:
    fields = {name: value for name, value in config.items() if name not in INERT_FIELDS}
    return {f"config field {name}": json.dumps(value, sort_keys=True) for name, value in fields.items()}


def _fit_to_pool(decoder: Decoder, pool_dtype: torch.dtype) -> Decoder:
    """The decoder with any FP8 scales folded in. It is refused if a KV cache of this type lacks the range."""
    if pool_dtype is torch.float8_e4m3fn:
        decoder = with_fp8_cache(decoder)
    check_pool_range(decoder, pool_dtype)
    return decoder


def pool_type(dtype: str, kv_cache_dtype: str) -> str:
    """torch's name for the KV cache's type, from that of the weights and the value of --kv-cache-dtype."""
    return {"auto": dtype, "fp8": "float8_e4m3fn"}.get(kv_cache_dtype, kv_cache_dtype)


def build_decoder(config: dict[str, Any], weights: WeightLoader) -> Decoder:
    """Calls the `build` of the family that `registry.py` lists for the config's `model_type`."""
    family = importlib.import_module(f"pdserve.models.{FAMILIES[config['model_type']]}")
    decoder: Decoder = family.build(SimpleNamespace(**config), weights)
    return decoder


def build_on_meta(
    folder: Path, config: dict[str, Any], dtype: torch.dtype, quantization: str | None, parallel: ParallelState
) -> Decoder:
    """This rank's shard with shapes but no numbers, from the configs alone. `quantization` is --quantization."""
    kernels = MetaKernels()
    checkpoint = DummyCheckpoint(kernels.device, folder)
    method = online_method(checkpoint.quant_config, quantization)
    return build_decoder(config, WeightLoader(checkpoint, kernels, dtype, parallel, lambda _: None, method))
