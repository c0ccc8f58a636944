"""Loads a rank's share of the model, and describes it to the leader."""

import logging
from pathlib import Path
from typing import Any

from pdserve import machine
from pdserve.config import WorkerConfig
from pdserve.models.loader import Model, load_model
from pdserve.parallel import world
from pdserve.parallel.place import Place
from pdserve.parallel.shape import Shape
from pdserve.rank.orders import Loaded

log = logging.getLogger(__name__)


def load_share(config: WorkerConfig, folder: Path, model_config: dict[str, Any], place: Place) -> tuple[Model, Loaded]:
    neighbours = Shape.of(config).per_node
    threads = config.threads or max(1, machine.default_threads() // neighbours)
    if threads * neighbours > (cpus := sum(map(len, machine.cores()))):
        wanted = f"--threads {threads}" if neighbours == 1 else f"a total of {threads * neighbours} compute threads"
        log.warning("%s is more than the %d that this worker can run at once, which is slow", wanted, cpus)
    settings = (config.dtype, config.kv_cache_dtype, config.attention_backend, threads)
    model = load_model(folder, model_config, *settings, place)
    world.wait_for_all()
    decoder = model.decoder
    return model, Loaded(
        kept=decoder.kept(),
        first_layer=min(decoder.layers),
        digests=model.digests,
        fingerprint=model.fingerprint,
        dtype=model.dtype,
        pool_dtype=model.pool_dtype,
        vocab=decoder.vocab,
        max_positions=decoder.max_positions,
        kernels=decoder.kernels.name,
        threads=threads,
        free_bytes=machine.available_memory() // neighbours,
    )
