"""How much of a GPU the pool may take: what is left once the largest steps have run."""

import logging

import torch

from pdserve import machine
from pdserve.config import WorkerConfig
from pdserve.errors import StartupError
from pdserve.kernels.interface import Limits
from pdserve.layers.decoder import Decoder
from pdserve.rank.orders import Work
from pdserve.rank.runner import Runner
from pdserve.sampling.params import SCORED_ROWS, Draw, SamplingParams
from pdserve.state.layout import Layout, components_of, pages_for
from pdserve.state.pool import Pool

log = logging.getLogger(__name__)

SPARE_BYTES = 1 << 30  # for graphs, staging buffers, kernels yet to load, and the allocator's gaps
COSTLIEST = SamplingParams(1, temperature=1, top_k=2, top_p=0.5, presence_penalty=1, top_logprobs=1)


def pool_budget(config: WorkerConfig, decoder: Decoder, pool_dtype: str) -> int:
    device = decoder.kernels.device
    gpu = torch.get_device_module(device)
    weights = gpu.memory_allocated(device)
    working = _profile(config, decoder, pool_dtype)
    gpu.empty_cache()
    free, total = gpu.mem_get_info(device)
    budget = int(free - working - SPARE_BYTES)
    if config.mem_fraction_static is None:
        budget -= total // 50
    elif (wanted := int(config.mem_fraction_static * total) - weights) <= 0:
        raise StartupError(
            f"the weights take {machine.size(weights)}, {weights / total:.2f} of {device}, which leaves no pool within "
            f"--mem-fraction-static {config.mem_fraction_static:g}"
        )
    elif wanted <= budget:
        budget = int(wanted)
    elif budget > 0:
        log.warning("--mem-fraction-static asks for a pool of %s, but %s fit", *map(machine.size, (wanted, budget)))
    if budget <= 0:
        raise StartupError(
            f"{device} has {machine.size(free)} free beside the weights, and steps need "
            f"{machine.size(working + SPARE_BYTES)}, which leaves no pool. Lower --chunked-prefill-size or "
            "--max-running-requests, or raise --tp-size."
        )
    return budget


def _profile(config: WorkerConfig, decoder: Decoder, pool_dtype: str) -> int:
    """The memory that steps need. This also compiles their kernels. All the sequences share a pool of one page."""
    device, ranks = decoder.kernels.device, decoder.place.tensor
    gpu, context = torch.get_device_module(device), min(config.context_length or 2**31, decoder.max_positions)
    layout = Layout(components_of(decoder.kept()), pool_dtype, config.page_size, (1, 1, 1), ranks.size)
    pool, running = Pool(layout, ranks.rank, device=device), config.max_running_requests
    chunk = min(config.chunked_prefill_size, context)
    limits = Limits(chunk + running, running, pages_for(context, config.page_size), context, SCORED_ROWS)
    runner = Runner(decoder, pool, limits)

    def peak(counts: list[int]) -> int:
        gpu.reset_peak_memory_stats(device)
        work = probe(counts, config.page_size, decoder.head is not None and ranks.rank == 0)
        runner.draw(work, runner.launch(work))
        gpu.synchronize(device)
        return int(gpu.max_memory_allocated(device) - gpu.memory_allocated(device))

    *_, decoding, prefilling = map(peak, trials(chunk, running))
    scoring = 2 * SCORED_ROWS * decoder.vocab * 4  # logits, in the ranks' parts and joined
    return decoding + prefilling + scoring  # graphs keep a decode step's memory to themselves


def trials(chunk: int, running: int) -> list[list[int]]:
    """Steps that use every tile of every kernel, so that no request waits for the compiler. The largest come last."""
    sizes = [2**power for power in range(max(chunk, running).bit_length())]
    steps = [[size] for size in sizes if size < chunk] + [[1] * size for size in sizes if size < running]
    steps += [[min(chunk, 2)] + [1] * size for size in sizes if size < running]
    return [*steps, [1] * running, [chunk] + [1] * (running - 1)]


def probe(counts: list[int], page_size: int, draws: bool) -> Work:
    """A step over new sequences of these lengths, whose state all goes to page 0."""
    positions, rows = [at for count in counts for at in range(count)], len(counts)
    starts = [sum(counts[:index]) for index in range(rows + 1)]
    slots, pages = [at % page_size for at in positions], [0] * pages_for(max(counts), page_size)
    batch = [[0] * len(positions), positions, slots, starts, counts, [0] * rows, pages, [at - 1 for at in starts[1:]]]
    batch += [slots, [0] * rows, pages, [0] * rows, [-1] * rows, counts]
    return Work(batch, [], [], [(Draw(row, COSTLIEST, 0, 0, 1, 0, [0]), 1) for row in range(rows * draws)])
