"""A replica's pools and limits, from the flags and from what its ranks have loaded."""

import logging
from bisect import bisect_left
from dataclasses import dataclass

import msgspec

from pdserve.config import DEFAULT_POOL_FRACTION, WorkerConfig
from pdserve.engine.core import EngineCore
from pdserve.errors import StartupError
from pdserve.ipc.messages import HardwareInfo
from pdserve.models.loading.digest import weights_digest
from pdserve.parallel.topology import Topology
from pdserve.runner.commands import InitCache, ShardInfo
from pdserve.sampling.params import MAX_PROMPT_LOGPROB_ROWS
from pdserve.scheduler.cache_manager import max_window_pages
from pdserve.state.layout import CacheGroup, StateLayout, components_of, pages_for
from pdserve.system import machine

log = logging.getLogger(__name__)

WORKING_MEMORY_BYTES = 300_000_000  # left free beside each rank's pool, for activations and requests
RECURRENT_PAGES_PER_SEQUENCE = 4  # its own, and its snapshots


@dataclass(frozen=True)
class EngineSizing:
    config: WorkerConfig
    layout: StateLayout
    fingerprint: dict[str, str]
    vocab_size: int
    context_length: int
    max_request_tokens: int  # request that the pool can hold
    chunk_size: int
    max_running: int
    overlap: bool
    use_cuda_graphs: bool
    hardware_info: HardwareInfo

    @property
    def init_cache_command(self) -> InitCache:
        pages = self.max_running * pages_for(min(self.context_length, self.max_request_tokens), self.layout.page_size)
        limits = (
            self.chunk_size + self.max_running,
            self.max_running,
            pages,
            min(self.context_length, self.max_request_tokens),
            MAX_PROMPT_LOGPROB_ROWS,
        )
        return InitCache(self.layout, limits, self.use_cuda_graphs)

    def make_core(self) -> EngineCore:
        limits = {"vocab": self.vocab_size, "chunk": self.chunk_size, "max_running": self.max_running}
        limits["headroom"] = self.config.num_reserved_decode_tokens
        return EngineCore(self.layout, timeout=self.config.request_timeout, overlap=self.overlap, **limits)


def size_engine(config: WorkerConfig, shares: list[ShardInfo]) -> EngineSizing:
    first, shape = shares[0], Topology.from_config(config)
    _check_alike(shares, shape)
    context = context_length(config, first.max_positions)
    components = components_of(kept for share in shares for kept in share.state_specs)
    stages = tuple(sorted({share.first_layer for share in shares}))
    empty = StateLayout(components, first.pool_dtype, config.page_size, (0, 0, 0), shape.tp_size, stages)
    overlap = first.supports_cuda_graphs and shape.pp_size == 1 and not config.disable_overlap_schedule
    # A stage's or a replica's share of a step has a size that only the others know.
    graphs = (
        first.supports_cuda_graphs
        and shape.pp_size == 1
        and not config.enable_dp_attention
        and not config.disable_cuda_graph
    )
    ahead = config.chunked_prefill_size * (shape.pp_size + overlap)
    layout = fit_pool(config, empty, context, ahead, min(share.free_bytes for share in shares))

    full, windowed, slots = layout.pages
    longest = longest_request(layout, context, ahead)
    running = min(config.max_running_requests, *(layout.pages[arena] for arena in layout.cache_groups))
    pools = [f"pool of {full * layout.page_size} tokens"] * bool(full)
    pools += [f"window pool of {windowed * layout.page_size} tokens"] * bool(windowed)
    pools += [f"{slots} slots of recurrent state"] * bool(slots)
    where = f"with {first.threads} thread{'s' * (first.threads > 1)}"
    if config.device != "cpu":
        where = f"on {config.device}:{config.base_gpu_id}" + " and up" * (shape.ranks_per_node > 1)
    log.info(
        "%s weights on %s kernels %s%s; context of %d tokens; %s (%s)",
        *(first.dtype, first.kernels, where),
        *(f" on each of {shape.world_size} ranks" * (shape.world_size > 1), context, ", ".join(pools)),
        machine.format_bytes(sum(map(layout.nbytes, range(layout.num_ranks)))),
    )
    if longest < context:
        log.warning("the pool is smaller than the context, so a request can have at most %d tokens", longest)
    fingerprint = {"weights": weights_digest([share.digests for share in shares])} | first.fingerprint
    chunk = min(config.chunked_prefill_size, longest)
    footing = HardwareInfo(first.hardware, first.threads, sum(share.weight_bytes for share in shares), layout)
    return EngineSizing(
        config, layout, fingerprint, first.vocab_size, context, longest, chunk, running, overlap, graphs, footing
    )


def context_length(config: WorkerConfig, positions: int) -> int:
    context = config.context_length or positions
    if context < 2:
        raise StartupError("--context-length must leave room for a prompt token and a new one")
    if context > positions:
        raise StartupError(f"--context-length {context} is beyond the model's {positions} positions")
    return context


def longest_request(layout: StateLayout, context: int, ahead: int) -> int:
    full, windowed, _ = layout.pages
    return (full or (0 if windowed >= max_window_pages(layout, ahead) else windowed)) * layout.page_size or context


def _check_alike(shares: list[ShardInfo], shape: Topology) -> None:
    """Each node has its own copy of the files, and its own flags."""
    if shape.tp_size > 1 and len(kernels := {share.kernels for share in shares}) > 1:
        raise StartupError(
            f"the nodes run different kernels ({' and '.join(sorted(kernels))}), so the ranks of a layer could "
            "choose different experts or tokens. Use like processors, or --attention-backend reference on all."
        )
    facts: dict[str, object] = {}
    for share in shares:
        own = {"--dtype": share.dtype, "--kv-cache-dtype": share.pool_dtype, **share.fingerprint}
        for name, value in (own | {f"the weight {name}": value for name, value in share.digests.items()}).items():
            if facts.setdefault(name, value) != value:
                raise StartupError(f"the nodes differ in {name}. Start all with the same model and flags.")


def fit_pool(config: WorkerConfig, empty: StateLayout, context: int, ahead: int, free_bytes: int) -> StateLayout:
    """Windows and slots get what the running requests can use, up to half of the memory. The rest is for tokens."""
    size, running, arenas = empty.page_size, config.max_running_requests, empty.cache_groups
    free, half, fraction = free_bytes, free_bytes // 2, "--mem-fraction-static"
    if config.device == "cpu":
        free, fraction = max(0, free_bytes - WORKING_MEMORY_BYTES), "--pool-memory-fraction"
        half = int(free * (config.pool_memory_fraction or DEFAULT_POOL_FRACTION) / 2)
        free = int(free * (config.pool_memory_fraction or (1.0 if config.max_total_tokens else DEFAULT_POOL_FRACTION)))

    def layout(pages: int, windows: int, slots: int) -> StateLayout:
        full, windowed, recurrent = (arena in arenas for arena in CacheGroup)
        return msgspec.structs.replace(empty, pages=(pages * full, windows * windowed, slots * recurrent))

    def cost(*pages: int) -> int:
        return max(1, *map(layout(*pages).nbytes, range(empty.num_ranks)))

    def nbytes(pages: int) -> int:
        return cost(pages, min(pages, windows), slots)

    # The chunks in flight, a window for each sequence, and as many again for the cache.
    least = max_window_pages(empty, ahead)
    windows = least + (2 * running - 1) * max_window_pages(empty, 1)
    if CacheGroup.FULL in arenas:
        windows = max(least, min(windows, half // cost(0, 1, 0)))
    slots = config.max_mamba_cache_size or max(1, min(RECURRENT_PAGES_PER_SEQUENCE * running, half // cost(0, 0, 1)))
    useful = running * pages_for(context, size)
    pages = useful if config.max_total_tokens is None else config.max_total_tokens // size
    if not pages:
        raise StartupError(f"--max-total-tokens {config.max_total_tokens} is less than one page of {size} tokens")
    most = bisect_left(range(1, pages + 1), True, key=lambda count: nbytes(count) > free)
    if most == pages or (most and config.max_total_tokens is None):
        return layout(most, min(most, windows), slots)
    lacking = f"but only {machine.format_bytes(free)} of memory is free for it"
    if CacheGroup.RECURRENT in arenas and nbytes(0) > free:
        way_out = "Lower --max-mamba-cache-size" if config.max_mamba_cache_size else f"Raise {fraction}"
        raise StartupError(
            f"recurrent state needs {machine.format_bytes(nbytes(0))} in {slots} slots, {lacking}. {way_out}."
        )
    pages = pages if config.max_total_tokens else 1
    raise StartupError(
        f"a pool of {pages * size} tokens needs {machine.format_bytes(nbytes(pages))}, {lacking}. "
        f"Lower --max-total-tokens to {most * size} or less."
    )
