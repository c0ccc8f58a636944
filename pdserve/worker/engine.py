"""A loaded model with its pool, core and runner, sized from the flags and the machine."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pdserve import machine
from pdserve.config import DEFAULT_POOL_FRACTION, WorkerConfig
from pdserve.errors import StartupError
from pdserve.kernels.interface import Limits
from pdserve.models.loader import Model, load_model
from pdserve.state.layout import Layout, pages_for
from pdserve.state.pool import Pool
from pdserve.worker.core import Core
from pdserve.worker.runner import Runner

log = logging.getLogger(__name__)

WORKING_MEMORY = 300_000_000  # left free beside the pool, for activations and requests


@dataclass(frozen=True)
class Engine:
    model: Model
    pool: Pool
    core: Core
    runner: Runner
    context_length: int

    @classmethod
    def load(cls, config: WorkerConfig, folder: Path, model_config: dict[str, Any]) -> "Engine":
        threads = config.threads or machine.default_threads()
        if threads > (cpus := sum(map(len, machine.cores()))):
            log.warning(
                "--threads %d is more than the %d that this worker can run at once, which is slow", threads, cpus
            )
        model = load_model(folder, model_config, config.dtype, config.kv_cache_dtype, config.attention_backend, threads)
        decoder = model.decoder
        context = config.context_length or decoder.max_positions
        if context < 2:
            raise StartupError("--context-length must leave room for a prompt token and a new one")
        if context > decoder.max_positions:
            raise StartupError(f"--context-length {context} is beyond the model's {decoder.max_positions} positions")

        layout = _size_pool(config, model, context)
        pool, tokens = Pool(layout, buffers=config.role != "colocated"), layout.pages * layout.page_size
        chunk, running = min(config.chunked_prefill_size, tokens), min(config.max_running_requests, layout.pages)
        limits = Limits(chunk + running, running, running * min(pages_for(context, layout.page_size), layout.pages))
        core = Core(
            config.role,
            layout,
            vocab=decoder.head.width,
            chunk=chunk,
            max_running=running,
            timeout=config.request_timeout,
        )
        log.info(
            "%s weights on %s kernels with %d thread%s; context of %d tokens; pool of %d tokens (%s)",
            *(model.dtype, decoder.kernels.name, threads, "s" * (threads > 1), context, tokens),
            machine.size(layout.nbytes),
        )
        if tokens < context:
            log.warning("the pool is smaller than the context, so a request can have at most %d tokens", tokens)
        return cls(model, pool, core, Runner(decoder, pool, limits), context)


def _size_pool(config: WorkerConfig, model: Model, context: int) -> Layout:
    components, size = tuple(model.decoder.state()), config.page_size
    page_bytes = Layout(components, model.pool_dtype, size, 1).nbytes
    fraction = config.pool_memory_fraction or (1.0 if config.max_total_tokens else DEFAULT_POOL_FRACTION)
    free = int(max(0, machine.available_memory() - WORKING_MEMORY) * fraction)
    if config.max_total_tokens is None:
        useful = config.max_running_requests * pages_for(context, size)
        pages = max(1, min(useful, free // page_bytes))
    elif not (pages := config.max_total_tokens // size):
        raise StartupError(f"--max-total-tokens {config.max_total_tokens} is less than one page of {size} tokens")
    if pages * page_bytes > free:
        raise StartupError(
            f"a pool of {pages * size} tokens needs {machine.size(pages * page_bytes)}, but only {machine.size(free)} "
            f"of memory is free for it. Lower --max-total-tokens to {free // page_bytes * size} or less."
        )
    return Layout(components, model.pool_dtype, size, pages)
