"""A replica's pools and limits, from the flags and from what its ranks have loaded."""

import logging
from bisect import bisect_left
from dataclasses import dataclass

import msgspec

from pdserve import machine
from pdserve.config import DEFAULT_POOL_FRACTION, WorkerConfig
from pdserve.errors import StartupError
from pdserve.models.digest import weights_digest
from pdserve.parallel.shape import Shape
from pdserve.protocol import Footing
from pdserve.rank.orders import Loaded, Prepare
from pdserve.sampling.params import SCORED_ROWS
from pdserve.scheduler.memory import window_pages
from pdserve.state.layout import Arena, Layout, components_of, pages_for
from pdserve.worker.core import Core

log = logging.getLogger(__name__)

WORKING_MEMORY = 300_000_000  # left free beside each rank's pool, for activations and requests
SLOTS_PER_SEQUENCE = 4  # its own, and its snapshots


@dataclass(frozen=True)
class Sizing:
    config: WorkerConfig
    layout: Layout
    fingerprint: dict[str, str]
    vocab: int
    context: int
    longest: int  # request that the pool can hold
    chunk: int
    running: int
    overlap: bool
    graphs: bool
    footing: Footing

    @property
    def prepare(self) -> Prepare:
        pages = self.running * pages_for(min(self.context, self.longest), self.layout.page_size)
        limits = self.chunk + self.running, self.running, pages, min(self.context, self.longest), SCORED_ROWS
        return Prepare(self.layout, limits, self.graphs)

    def core(self) -> Core:
        limits = {"vocab": self.vocab, "chunk": self.chunk, "max_running": self.running}
        limits["headroom"] = self.config.num_reserved_decode_tokens
        return Core(self.layout, timeout=self.config.request_timeout, overlap=self.overlap, **limits)


def size(config: WorkerConfig, shares: list[Loaded]) -> Sizing:
    first, shape = shares[0], Shape.of(config)
    _check_alike(shares, shape)
    context = context_length(config, first.max_positions)
    components = components_of(kept for share in shares for kept in share.kept)
    stages = tuple(sorted({share.first_layer for share in shares}))
    empty = Layout(components, first.pool_dtype, config.page_size, (0, 0, 0), shape.tp_size, stages)
    overlap = first.pads and shape.stages == 1 and not config.disable_overlap_schedule
    # A stage's or a replica's share of a step has a size that only the others know.
    graphs = first.pads and shape.stages == 1 and not config.enable_dp_attention and not config.disable_cuda_graph
    ahead = config.chunked_prefill_size * (shape.stages + overlap)
    layout = fill(config, empty, context, ahead, min(share.free_bytes for share in shares))

    full, windowed, slots = layout.pages
    longest = longest_request(layout, context, ahead)
    running = min(config.max_running_requests, *(layout.pages[arena] for arena in layout.arenas))
    pools = [f"pool of {full * layout.page_size} tokens"] * bool(full)
    pools += [f"window pool of {windowed * layout.page_size} tokens"] * bool(windowed)
    pools += [f"{slots} slots of recurrent state"] * bool(slots)
    where = f"with {first.threads} thread{'s' * (first.threads > 1)}"
    if config.device != "cpu":
        where = f"on {config.device}:{config.base_gpu_id}" + " and up" * (shape.per_node > 1)
    log.info(
        "%s weights on %s kernels %s%s; context of %d tokens; %s (%s)",
        *(first.dtype, first.kernels, where),
        *(f" on each of {shape.ranks} ranks" * (shape.ranks > 1), context, ", ".join(pools)),
        machine.size(sum(map(layout.nbytes, range(layout.ranks)))),
    )
    if longest < context:
        log.warning("the pool is smaller than the context, so a request can have at most %d tokens", longest)
    fingerprint = {"weights": weights_digest([share.digests for share in shares])} | first.fingerprint
    chunk = min(config.chunked_prefill_size, longest)
    footing = Footing(first.hardware, first.threads, sum(share.weight_bytes for share in shares), layout)
    return Sizing(config, layout, fingerprint, first.vocab, context, longest, chunk, running, overlap, graphs, footing)


def context_length(config: WorkerConfig, positions: int) -> int:
    context = config.context_length or positions
    if context < 2:
        raise StartupError("--context-length must leave room for a prompt token and a new one")
    if context > positions:
        raise StartupError(f"--context-length {context} is beyond the model's {positions} positions")
    return context


def longest_request(layout: Layout, context: int, ahead: int) -> int:
    full, windowed, _ = layout.pages
    return (full or (0 if windowed >= window_pages(layout, ahead) else windowed)) * layout.page_size or context


def _check_alike(shares: list[Loaded], shape: Shape) -> None:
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


def fill(config: WorkerConfig, empty: Layout, context: int, ahead: int, free_bytes: int) -> Layout:
    """Windows and slots get what the running requests can use, up to half of the memory. The rest is for tokens."""
    size, running, arenas = empty.page_size, config.max_running_requests, empty.arenas
    free, half, fraction = free_bytes, free_bytes // 2, "--mem-fraction-static"
    if config.device == "cpu":
        free, fraction = max(0, free_bytes - WORKING_MEMORY), "--pool-memory-fraction"
        half = int(free * (config.pool_memory_fraction or DEFAULT_POOL_FRACTION) / 2)
        free = int(free * (config.pool_memory_fraction or (1.0 if config.max_total_tokens else DEFAULT_POOL_FRACTION)))

    def layout(pages: int, windows: int, slots: int) -> Layout:
        full, windowed, recurrent = (arena in arenas for arena in Arena)
        return msgspec.structs.replace(empty, pages=(pages * full, windows * windowed, slots * recurrent))

    def cost(*pages: int) -> int:
        return max(1, *map(layout(*pages).nbytes, range(empty.ranks)))

    def nbytes(pages: int) -> int:
        return cost(pages, min(pages, windows), slots)

    # The chunks in flight, a window for each sequence, and as many again for the cache.
    least = window_pages(empty, ahead)
    windows = least + (2 * running - 1) * window_pages(empty, 1)
    if Arena.FULL in arenas:
        windows = max(least, min(windows, half // cost(0, 1, 0)))
    slots = config.max_mamba_cache_size or max(1, min(SLOTS_PER_SEQUENCE * running, half // cost(0, 0, 1)))
    useful = running * pages_for(context, size)
    pages = useful if config.max_total_tokens is None else config.max_total_tokens // size
    if not pages:
        raise StartupError(f"--max-total-tokens {config.max_total_tokens} is less than one page of {size} tokens")
    most = bisect_left(range(1, pages + 1), True, key=lambda count: nbytes(count) > free)
    if most == pages or (most and config.max_total_tokens is None):
        return layout(most, min(most, windows), slots)
    lacking = f"but only {machine.size(free)} of memory is free for it"
    if Arena.SLOT in arenas and nbytes(0) > free:
        way_out = "Lower --max-mamba-cache-size" if config.max_mamba_cache_size else f"Raise {fraction}"
        raise StartupError(f"recurrent state needs {machine.size(nbytes(0))} in {slots} slots, {lacking}. {way_out}.")
    pages = pages if config.max_total_tokens else 1
    raise StartupError(
        f"a pool of {pages * size} tokens needs {machine.size(nbytes(pages))}, {lacking}. "
        f"Lower --max-total-tokens to {most * size} or less."
    )
