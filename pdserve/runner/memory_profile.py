"""How much of a GPU the pool may take: what is left once the largest steps have run."""

import logging

import torch

from pdserve.config import WorkerConfig
from pdserve.errors import StartupError
from pdserve.kernels.interface import BatchLimits
from pdserve.layers.decoder import Decoder
from pdserve.runner.commands import StepInput
from pdserve.runner.model_runner import ModelRunner
from pdserve.sampling.params import MAX_PROMPT_LOGPROB_ROWS, SampleRequest, SamplingParams
from pdserve.state.layout import StateLayout, components_of, pages_for
from pdserve.state.pool import StatePool
from pdserve.system import machine

log = logging.getLogger(__name__)

SPARE_BYTES = 1 << 30  # for graphs, staging buffers, kernels yet to load, and the allocator's gaps
COSTLIEST_PARAMS = SamplingParams(1, temperature=1, top_k=2, top_p=0.5, presence_penalty=1, top_logprobs=1)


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
            f"the weights take {machine.format_bytes(weights)}, {weights / total:.2f} of {device}, which leaves no pool within "
            f"--mem-fraction-static {config.mem_fraction_static:g}"
        )
    elif wanted <= budget:
        budget = int(wanted)
    elif budget > 0:
        log.warning(
            "--mem-fraction-static asks for a pool of %s, but %s fit", *map(machine.format_bytes, (wanted, budget))
        )
    if budget <= 0:
        raise StartupError(
            f"{device} has {machine.format_bytes(free)} free beside the weights, and steps need "
            f"{machine.format_bytes(working + SPARE_BYTES)}, which leaves no pool. Lower --chunked-prefill-size or "
            "--max-running-requests, or raise --tp-size."
        )
    return budget


def _profile(config: WorkerConfig, decoder: Decoder, pool_dtype: str) -> int:
    """The memory that steps need. This also compiles their kernels. All the sequences share a pool of one page."""
    device, ranks = decoder.kernels.device, decoder.parallel.tp_group
    gpu, context = torch.get_device_module(device), min(config.context_length or 2**31, decoder.max_positions)
    layout = StateLayout(components_of(decoder.state_specs()), pool_dtype, config.page_size, (1, 1, 1), ranks.size)
    pool, running = StatePool(layout, ranks.rank, device=device), config.max_running_requests
    chunk = min(config.chunked_prefill_size, context)
    limits = BatchLimits(
        chunk + running, running, pages_for(context, config.page_size), context, MAX_PROMPT_LOGPROB_ROWS
    )
    runner = ModelRunner(decoder, pool, limits)

    def peak(counts: list[int]) -> int:
        gpu.reset_peak_memory_stats(device)
        work = dummy_step(counts, config.page_size, decoder.lm_head is not None and ranks.rank == 0)
        runner.sample(work, runner.forward(work))
        gpu.synchronize(device)
        return int(gpu.max_memory_allocated(device) - gpu.memory_allocated(device))

    *_, decoding, prefilling = map(peak, warmup_batches(chunk, running))
    scoring = 2 * MAX_PROMPT_LOGPROB_ROWS * decoder.vocab_size * 4  # logits, in the ranks' parts and joined
    return decoding + prefilling + scoring  # graphs keep a decode step's memory to themselves


def warmup_batches(chunk: int, running: int) -> list[list[int]]:
    """Steps that use every tile of every kernel, so that no request waits for the compiler. The largest come last."""
    sizes = [2**power for power in range(max(chunk, running).bit_length())]
    steps = [[size] for size in sizes if size < chunk] + [[1] * size for size in sizes if size < running]
    steps += [[min(chunk, 2)] + [1] * size for size in sizes if size < running]
    return [*steps, [1] * running, [chunk] + [1] * (running - 1)]


def dummy_step(counts: list[int], page_size: int, draws: bool) -> StepInput:
    """A step over new sequences of these lengths, whose state all goes to page 0."""
    positions, rows = [at for count in counts for at in range(count)], len(counts)
    starts = [sum(counts[:index]) for index in range(rows + 1)]
    slots, pages = [at % page_size for at in positions], [0] * pages_for(max(counts), page_size)
    batch = [[0] * len(positions), positions, slots, starts, counts, [0] * rows, pages, [at - 1 for at in starts[1:]]]
    batch += [slots, [0] * rows, pages, [0] * rows, [-1] * rows, counts]
    return StepInput(
        batch, [], [], [(SampleRequest(row, COSTLIEST_PARAMS, 0, 0, 1, 0, [0]), 1) for row in range(rows * draws)]
    )
