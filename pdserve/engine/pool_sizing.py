"""Sizes a replica's pool and batches, from the flags and from what its ranks have loaded."""

import logging
from bisect import bisect_left
from dataclasses import dataclass, replace

import msgspec

from pdserve.config import DEFAULT_POOL_FRACTION, WorkerConfig
from pdserve.engine.core import EngineCore
from pdserve.errors import StartupError
from pdserve.ipc.messages import HardwareInfo
from pdserve.models.loading.digest import weights_digest
from pdserve.runner.commands import InitCache, ShardInfo
from pdserve.sampling.params import MAX_PROMPT_LOGPROB_ROWS
from pdserve.scheduler.cache_manager import max_window_pages
from pdserve.scheduler.speculation.settings import AUTOMATIC_NGRAM, SpeculationSettings, max_drafter_tokens
from pdserve.state.layout import TARGET_CACHE_GROUPS, CacheGroup, DraftLayout, StateLayout, components_of, pages_for
from pdserve.system.machine import format_bytes
from pdserve.system.topology import Topology

log = logging.getLogger(__name__)

WORKING_MEMORY_BYTES = 300_000_000  # left free beside each rank's pool on a CPU, for activations and requests
RECURRENT_PAGES_PER_SEQUENCE = 4  # its own, and its snapshots
HIDDEN_PAGES_PER_SEQUENCE = 2  # its own, and one that a transfer or a waiting choice holds


@dataclass(frozen=True)
class EngineSizing:
    """The pool's layout and the limits of each replica, as they follow from the flags, the model and free memory."""

    config: WorkerConfig
    layout: StateLayout
    fingerprint: dict[str, str]
    vocab_size: int
    context_length: int
    max_request_tokens: int  # the longest request that the pool can hold
    chunk_size: int  # prompt tokens in a step
    max_running: int  # sequences in a step
    overlap: bool  # a step is scheduled while the one before it runs
    use_cuda_graphs: bool
    hardware_info: HardwareInfo
    speculation: SpeculationSettings | None = None

    @property
    def init_cache_command(self) -> InitCache:
        max_seq_len = min(self.context_length, self.max_request_tokens)
        limits = {
            "max_tokens": self.chunk_size + self.max_running,
            "max_seqs": self.max_running,
            "max_pages": self.max_running * pages_for(max_seq_len, self.layout.page_size),
            "max_seq_len": max_seq_len,
            "max_prompt_logprob_rows": MAX_PROMPT_LOGPROB_ROWS,
        }
        if (speculation := self.speculation) is not None:
            limits["max_draft_tokens"] = speculation.max_drafts_per_step(self.max_running)
            limits["max_drafts"] = speculation.max_drafts
            limits["max_drafter_tokens"] = max_drafter_tokens(self.chunk_size, self.max_running)
            limits["max_tokens"] += limits["max_draft_tokens"]
        return InitCache(self.layout, limits, self.use_cuda_graphs)

    def make_core(self) -> EngineCore:
        return EngineCore(
            self.layout,
            vocab_size=self.vocab_size,
            chunk_size=self.chunk_size,
            max_running=self.max_running,
            timeout=self.config.request_timeout,
            overlap=self.overlap,
            headroom=self.config.num_reserved_decode_tokens,
            speculation=self.speculation,
        )


def size_engine(config: WorkerConfig, shards: list[ShardInfo]) -> EngineSizing:
    """Sizes the engine from every rank's `ShardInfo`, and logs the result."""
    topology = Topology.from_config(config)
    _check_alike(shards, topology)
    first = shards[0]
    context = context_length(config, first.max_positions)

    # With pipeline stages or shared experts, a rank's part of a step has a size that only the others know.
    has_static_steps = first.supports_cuda_graphs and topology.pp_size == 1
    overlap = has_static_steps and not config.disable_overlap_schedule
    use_cuda_graphs = has_static_steps and not config.enable_dp_attention and not config.disable_cuda_graph
    steps_in_flight = 2 if overlap else topology.pp_size
    tokens_in_flight = config.chunked_prefill_size * steps_in_flight

    drafters = [shard.drafter for shard in shards if shard.drafter is not None]
    specs = [spec for shard in shards for spec in shard.state_specs]
    specs += [spec for drafter in drafters for spec in drafter.state_specs]
    components = components_of(specs)
    stages = tuple(sorted({shard.first_layer for shard in shards}))
    empty = StateLayout(components, first.pool_dtype, config.page_size, (0, 0, 0), topology.tp_size, stages)
    if drafters:
        digest = weights_digest([drafter.digests for drafter in drafters])
        empty = msgspec.structs.replace(empty, drafter=DraftLayout(digest, (0, 0)))
    layout = fit_pool(config, empty, context, tokens_in_flight, min(shard.free_bytes for shard in shards))
    max_request_tokens = longest_request(layout, context, tokens_in_flight)

    _log_sizes(config, topology, first, layout, context)
    speculation = _choose_speculation(config, shards)
    _log_speculation(config, speculation)
    if max_request_tokens < context:
        log.warning("the pool is smaller than the context, so a request can have at most %d tokens", max_request_tokens)
    return EngineSizing(
        config=config,
        layout=layout,
        fingerprint={"weights": _weights_fingerprint(shards)} | first.fingerprint,
        vocab_size=first.vocab_size,
        context_length=context,
        max_request_tokens=max_request_tokens,
        chunk_size=min(config.chunked_prefill_size, max_request_tokens),
        max_running=min(config.max_running_requests, *(layout.pages[group] for group in layout.cache_groups)),
        overlap=overlap,
        use_cuda_graphs=use_cuda_graphs,
        hardware_info=HardwareInfo(first.hardware, first.threads, sum(shard.weight_bytes for shard in shards), layout),
        speculation=speculation,
    )


def _choose_speculation(config: WorkerConfig, shards: list[ShardInfo]) -> SpeculationSettings | None:
    """The flags' settings. `auto` drafts by NGRAM only where that has been measured to cost next to nothing."""
    if config.speculative_algorithm == "auto":
        is_measured = len(shards) == 1 and shards[0].kernels.startswith("cpu") and shards[0].is_dense_transformer
        return AUTOMATIC_NGRAM if is_measured else None
    settings = SpeculationSettings.from_config(config)
    drafter = next((shard.drafter for shard in shards if shard.drafter is not None), None)
    return replace(settings, drafter_context=drafter.max_positions) if settings and drafter else settings


def context_length(config: WorkerConfig, max_positions: int) -> int:
    """--context-length, or by default the model's."""
    context = config.context_length or max_positions
    if context < 2:
        raise StartupError("--context-length must leave room for a prompt token and a new one")
    if context > max_positions:
        raise StartupError(f"--context-length {context} is beyond the model's {max_positions} positions")
    return context


def longest_request(layout: StateLayout, context: int, tokens_in_flight: int) -> int:
    """The most tokens of one request that the pool can hold. Without full attention, it seldom sets a limit."""
    full_pages, window_pages, _ = layout.pages
    if full_pages:
        return full_pages * layout.page_size
    if 0 < window_pages < max_window_pages(layout, tokens_in_flight):  # too few for a window to slide in
        return window_pages * layout.page_size
    return context


def fit_pool(
    config: WorkerConfig, empty: StateLayout, context: int, tokens_in_flight: int, free_bytes: int
) -> StateLayout:
    """Gives a layout without pages as many as fit in `free_bytes` on each rank, or as the flags ask for.

    Sliding windows and recurrent state each get what the running requests can use, up to half of the memory. The rest
    is for full attention, and a drafter gets as many pages as that.
    `tokens_in_flight` is the most that the steps in flight compute of one sequence.
    """
    page_size = empty.page_size
    max_running = config.max_running_requests
    budget, half = _pool_budgets(config, free_bytes)

    def with_pages(*counts: int) -> StateLayout:
        pairs = zip(TARGET_CACHE_GROUPS, counts, strict=True)
        pages = [count if group in empty.cache_groups else 0 for group, count in pairs]
        return msgspec.structs.replace(empty, pages=tuple(pages))

    def rank_bytes(layout: StateLayout) -> int:
        return max(1, *map(layout.nbytes, range(empty.num_ranks)))

    # Window pages for the chunks in flight, a window for each sequence, and as many again for the prefix cache.
    min_window_pages = max_window_pages(empty, tokens_in_flight)
    window_pages = min_window_pages + (2 * max_running - 1) * max_window_pages(empty, 1)
    if CacheGroup.FULL in empty.cache_groups:
        window_pages = max(min_window_pages, min(window_pages, half // rank_bytes(with_pages(0, 1, 0))))
    affordable_recurrent_pages = half // rank_bytes(with_pages(0, 0, 1))
    useful_recurrent_pages = RECURRENT_PAGES_PER_SEQUENCE * max_running
    if (speculation := SpeculationSettings.from_config(config)) is not None:
        useful_recurrent_pages += speculation.max_drafts_per_step(max_running)
    recurrent_pages = config.max_mamba_cache_size or max(1, min(useful_recurrent_pages, affordable_recurrent_pages))

    def pool_of(num_pages: int) -> StateLayout:
        layout = with_pages(num_pages, min(num_pages, window_pages), recurrent_pages)
        if empty.drafter is None:
            return layout
        hidden_pages = HIDDEN_PAGES_PER_SEQUENCE * max_running if CacheGroup.HIDDEN in empty.draft_cache_groups else 0
        return msgspec.structs.replace(layout, drafter=DraftLayout(empty.drafter.digest, (num_pages, hidden_pages)))

    if config.max_total_tokens is None:
        wanted = max_running * pages_for(context, page_size)  # all that running requests can use
    else:
        wanted = config.max_total_tokens // page_size
    if not wanted:
        raise StartupError(f"--max-total-tokens {config.max_total_tokens} is less than one page of {page_size} tokens")
    affordable = bisect_left(range(1, wanted + 1), True, key=lambda count: rank_bytes(pool_of(count)) > budget)
    if affordable == wanted or (affordable and config.max_total_tokens is None):
        return pool_of(affordable)

    shortage = f"but only {format_bytes(budget)} of memory is free for it"
    recurrent_bytes = rank_bytes(pool_of(0))
    if CacheGroup.RECURRENT in empty.cache_groups and recurrent_bytes > budget:
        fraction_flag = "--pool-memory-fraction" if config.device == "cpu" else "--mem-fraction-static"
        way_out = "Lower --max-mamba-cache-size" if config.max_mamba_cache_size else f"Raise {fraction_flag}"
        raise StartupError(
            f"recurrent state needs {format_bytes(recurrent_bytes)} in {recurrent_pages} slots, {shortage}. {way_out}."
        )
    needed = wanted if config.max_total_tokens else 1
    raise StartupError(
        f"a pool of {needed * page_size} tokens needs {format_bytes(rank_bytes(pool_of(needed)))}, {shortage}. "
        f"Lower --max-total-tokens to {affordable * page_size} or less."
    )


def _pool_budgets(config: WorkerConfig, free_bytes: int) -> tuple[int, int]:
    """The bytes that a rank's pool may take, and the half that sliding windows or recurrent state may take.

    On a CPU, --max-total-tokens alone lets the pool take all that is free. That does not enlarge the half.
    """
    if config.device != "cpu":
        return free_bytes, free_bytes // 2
    usable = max(0, free_bytes - WORKING_MEMORY_BYTES)
    fraction = config.pool_memory_fraction or DEFAULT_POOL_FRACTION
    half = int(usable * fraction / 2)
    if config.max_total_tokens and not config.pool_memory_fraction:
        return usable, half
    return int(usable * fraction), half


def _check_alike(shards: list[ShardInfo], topology: Topology) -> None:
    """Refuses ranks that have loaded different models. Each node has its own copy of the files, and its own flags."""
    kernels = {shard.kernels for shard in shards}
    if topology.tp_size > 1 and len(kernels) > 1:
        raise StartupError(
            f"the nodes run different kernels ({' and '.join(sorted(kernels))}), so the ranks of a layer could "
            "choose different experts or tokens. Use like processors, or --attention-backend reference on all."
        )
    first_seen: dict[str, object] = {}
    for shard in shards:
        flags = {"--dtype": shard.dtype, "--quantization": shard.quantization, "--kv-cache-dtype": shard.pool_dtype}
        weights = {f"the weight {name}": digest for name, digest in shard.digests.items()}
        if shard.drafter is not None:
            weights |= {f"the drafter's {name}": digest for name, digest in shard.drafter.digests.items()}
        for name, value in (flags | shard.fingerprint | weights).items():
            if first_seen.setdefault(name, value) != value:
                raise StartupError(f"the nodes differ in {name}. Start all with the same model and flags.")


def _weights_fingerprint(shards: list[ShardInfo]) -> str:
    """The digest of the weights, and the name of their quantization, so that a mismatch shows it."""
    digest = weights_digest([shard.digests for shard in shards])
    quantization = shards[0].quantization
    return f"{digest} quantized as {quantization}" if quantization else digest


def _log_sizes(config: WorkerConfig, topology: Topology, shard: ShardInfo, layout: StateLayout, context: int) -> None:
    if config.device == "cpu":
        where = f"with {shard.threads} threads" if shard.threads > 1 else f"with {shard.threads} thread"
    else:
        where = f"on {config.device}:{config.base_gpu_id}"
        if topology.ranks_per_node > 1:
            where += " and up"
    if topology.world_size > 1:
        where += f" on each of {topology.world_size} ranks"

    full_pages, window_pages, recurrent_pages = layout.pages
    pools = []
    if full_pages:
        pools.append(f"pool of {full_pages * layout.page_size} tokens")
    if window_pages:
        pools.append(f"window pool of {window_pages * layout.page_size} tokens")
    if recurrent_pages:
        pools.append(f"{recurrent_pages} slots of recurrent state")
    log.info(
        "%s weights on %s kernels %s; context of %d tokens; %s (%s)",
        shard.quantization or shard.dtype,
        shard.kernels,
        where,
        context,
        ", ".join(pools),
        format_bytes(sum(map(layout.nbytes, range(layout.num_ranks)))),
    )


def _log_speculation(config: WorkerConfig, settings: SpeculationSettings | None) -> None:
    if settings is None:
        return
    source = "earlier text"
    if settings.has_drafter:
        source = config.speculative_draft_model_path or "the checkpoint's own layers"
    length = "as many as pay" if settings.adaptive else "whether or not they pay"
    chain = f"a chain of up to {settings.max_drafts} drafts from {source}"
    log.info("speculative decoding by %s: %s, %s", settings.algorithm, chain, length)
