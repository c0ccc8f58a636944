"""Finds how much of a GPU the pool may take, by running the largest steps and measuring their memory."""

import logging
from collections.abc import Iterator
from itertools import accumulate

import torch

from pdserve.config import WorkerConfig
from pdserve.errors import StartupError
from pdserve.kernels.interface import BatchLimits
from pdserve.layers.model import Model
from pdserve.parallel.group import shard_range
from pdserve.runner.cuda_graphs import verification_sizes
from pdserve.runner.drafting.load import LoadedDrafter
from pdserve.runner.model_runner import ModelRunner
from pdserve.runner.step_input import DrafterInput, PageTableUpdate, StepInput
from pdserve.sampling.inputs import NewSampledSequence, SamplingInput
from pdserve.sampling.params import MAX_PROMPT_LOGPROB_ROWS, SamplingParams
from pdserve.scheduler.speculation.settings import SpeculationSettings, max_drafter_tokens
from pdserve.state.layout import (
    NUM_HIDDEN_STATES,
    TARGET_CACHE_GROUPS,
    CacheGroup,
    DraftLayout,
    StateLayout,
    components_of,
    pages_for,
)
from pdserve.state.pool import StatePool
from pdserve.system.machine import format_bytes

log = logging.getLogger(__name__)

SPARE_BYTES = 1 << 30  # for graphs, staging buffers, kernels yet to load, and the allocator's gaps
COSTLIEST_PARAMS = SamplingParams(1, temperature=1, top_k=2, top_p=0.5, presence_penalty=1, top_logprobs=1)


def pool_budget(config: WorkerConfig, decoder: Model, pool_dtype: str, drafter: LoadedDrafter | None = None) -> int:
    """The bytes that the pool may have: what the largest steps leave, or less if --mem-fraction-static says so."""
    device = decoder.kernels.device
    gpu = torch.get_device_module(device)
    weight_bytes = gpu.memory_allocated(device)
    step_bytes = _profile_steps(config, decoder, pool_dtype, drafter) + SPARE_BYTES
    gpu.empty_cache()
    free_bytes, total_bytes = gpu.mem_get_info(device)
    budget = int(free_bytes - step_bytes)

    if config.mem_fraction_static is None:
        budget -= total_bytes // 50
    else:
        wanted = int(config.mem_fraction_static * total_bytes - weight_bytes)
        if wanted <= 0:
            raise StartupError(
                f"the weights take {format_bytes(weight_bytes)}, {weight_bytes / total_bytes:.2f} of {device}, "
                f"which leaves no pool within --mem-fraction-static {config.mem_fraction_static:g}"
            )
        if 0 < budget < wanted:
            log.warning(
                "--mem-fraction-static asks for a pool of %s, but %s fit", format_bytes(wanted), format_bytes(budget)
            )
        budget = min(budget, wanted)

    if budget <= 0:
        raise StartupError(
            f"{device} has {format_bytes(free_bytes)} free beside the weights, and steps need "
            f"{format_bytes(step_bytes)}, which leaves no pool. Lower --chunked-prefill-size or "
            "--max-running-requests, or raise --tp-size."
        )
    return budget


def _profile_steps(config: WorkerConfig, decoder: Model, pool_dtype: str, drafter: LoadedDrafter | None) -> int:
    """The bytes that steps need. This also compiles their kernels. All the sequences share a pool of one page."""
    device = decoder.kernels.device
    gpu = torch.get_device_module(device)
    tp_group = decoder.parallel.tp_group
    context_length = min(config.context_length or 2**31, decoder.max_positions)
    chunk_size = min(config.chunked_prefill_size, context_length)
    max_seqs = config.max_running_requests

    limits = _profile_limits(config, chunk_size, context_length)
    components = components_of(decoder.state_specs() + ([] if drafter is None else drafter.info.state_specs))
    draft_layout = None if drafter is None else DraftLayout("", (1, 1))
    layout = StateLayout(components, pool_dtype, config.page_size, (1, 1, 1), tp_group.size, drafter=draft_layout)
    pool = StatePool(layout, tp_group.rank, device=device)
    bytes_before = gpu.memory_allocated(device)
    runner = ModelRunner(decoder, pool, limits, drafter=drafter)
    buffer_bytes = int(gpu.memory_allocated(device) - bytes_before)  # for a head's hidden states
    params = COSTLIEST_PARAMS if decoder.computes_logits and tp_group.rank == 0 else None

    def peak_bytes(step: StepInput) -> int:
        gpu.reset_peak_memory_stats(device)
        runner.execute(step)
        gpu.synchronize(device)
        return int(gpu.max_memory_allocated(device) - gpu.memory_allocated(device))

    # The largest step need not take the most: a matmul of few rows splits its depth, and keeps each split's sums.
    batches = warmup_batches(chunk_size, max_seqs)
    peaks = [(max(each) == 1, peak_bytes(dummy_step(each, config.page_size, params))) for each in batches]
    if limits.max_draft_tokens:
        peaks.append((True, peak_bytes(largest_verification(limits, config.page_size, params))))
        peaks.append((False, peak_bytes(largest_verification(limits, config.page_size, params, chunk_size))))
    graph_bytes = max(peak for is_decode, peak in peaks if is_decode)  # graphs keep a step's memory to themselves
    step_bytes = max(peak for _, peak in peaks)
    if sizes := verification_sizes(max_seqs, limits.max_draft_tokens):  # and they leave their logits in a buffer
        graph_bytes += (sizes[-1].rows + (0 if drafter is None else max_seqs)) * decoder.vocab_size * 4

    if drafter is not None:
        batches.append([chunk_size + NUM_HIDDEN_STATES] + [NUM_HIDDEN_STATES] * (max_seqs - 1))
        draft_peaks = [(max(each) == 1, peak_bytes(dummy_drafting(each, config.page_size, params))) for each in batches]
        graph_bytes += max(peak for is_decode, peak in draft_peaks if is_decode)
        step_bytes += max(peak for _, peak in draft_peaks)  # it may catch up while the target's logits are still held

    for step in prompt_logprob_steps(chunk_size, max_seqs, config.page_size):
        runner.forward(step)
    prompt_logprob_bytes = 2 * MAX_PROMPT_LOGPROB_ROWS * decoder.vocab_size * 4  # logits, in shards and gathered
    return buffer_bytes + graph_bytes + step_bytes + prompt_logprob_bytes


def _profile_limits(config: WorkerConfig, chunk_size: int, context_length: int) -> BatchLimits:
    """The limits of the steps that are profiled, in which no sequence is longer than its new tokens."""
    max_seqs = config.max_running_requests
    speculation = SpeculationSettings.from_config(config)
    max_draft_tokens = 0 if speculation is None else speculation.max_drafts_per_step(max_seqs)
    drafter_tokens = max_drafter_tokens(chunk_size, max_seqs)
    return BatchLimits(
        max_tokens=chunk_size + max_seqs + max_draft_tokens,
        max_seqs=max_seqs,
        max_pages=pages_for(drafter_tokens, config.page_size) + 2 * max_seqs,
        max_seq_len=context_length,
        max_prompt_logprob_rows=MAX_PROMPT_LOGPROB_ROWS,
        max_draft_tokens=max_draft_tokens,
        max_drafts=0 if speculation is None else speculation.max_drafts,
        max_drafter_tokens=drafter_tokens,
    )


def warmup_batches(chunk_size: int, max_seqs: int) -> list[list[int]]:
    """The query lengths of steps that use every tile of every kernel, so that no request waits for the compiler."""
    sizes = [2**power for power in range(max(chunk_size, max_seqs).bit_length())]
    prefills = [[size] for size in sizes if size < chunk_size]
    decodes = [[1] * size for size in sizes if size < max_seqs]
    mixed = [[min(chunk_size, 2), *decode] for decode in decodes]
    return [*prefills, *decodes, *mixed, [1] * max_seqs, [chunk_size] + [1] * (max_seqs - 1)]


def prompt_logprob_steps(chunk_size: int, max_seqs: int, page_size: int) -> Iterator[StepInput]:
    """Warm-up steps with more rows of logits than sequences, for which a quantized LM head has further tiles."""
    extra_rows = (2**power for power in range(MAX_PROMPT_LOGPROB_ROWS.bit_length()))
    for prompt_len in sorted({min(chunk_size, 1 + rows) for rows in extra_rows}):
        step = dummy_step([prompt_len] + [1] * (max_seqs - 1), page_size)
        step.logits_indices = list(range(len(step.input_ids)))
        yield step


def dummy_step(query_lens: list[int], page_size: int, params: SamplingParams | None = None) -> StepInput:
    """A step over new sequences of these lengths, whose state all goes to page 0. With `params`, each samples."""
    seq_ids = list(range(len(query_lens)))
    page_tables = []
    for seq_id, query_len in enumerate(query_lens):
        for cache_group in TARGET_CACHE_GROUPS:
            num_pages = 1 if cache_group is CacheGroup.RECURRENT else pages_for(query_len, page_size)
            page_tables.append(PageTableUpdate(seq_id, cache_group, 0, [0] * num_pages))
    sampling = SamplingInput()
    if params is not None:
        sampling = SamplingInput(
            new_sequences=[
                NewSampledSequence(seq_id, params, seed=0, choice=0, num_prompt_tokens=0) for seq_id in seq_ids
            ],
            seq_ids=seq_ids,
            logits_rows=seq_ids,
            positions=query_lens,
            num_choices=[1] * len(seq_ids),
        )
    return StepInput(
        released=seq_ids,  # an earlier dummy step used the same ids
        page_table_updates=page_tables,
        seq_ids=seq_ids,
        query_lens=query_lens,
        seq_lens=query_lens,
        input_ids=[0] * sum(query_lens),
        logits_indices=[end - 1 for end in accumulate(query_lens)],
        sampling=sampling,
    )


def largest_verification(
    limits: BatchLimits, page_size: int, params: SamplingParams | None, prompt_len: int = 0
) -> StepInput:
    """A dummy step with the most sequences and drafts. With `prompt_len`, one of them is a prompt instead."""
    num_decoding = limits.max_seqs - bool(prompt_len)
    shares = (shard_range(limits.max_draft_tokens, index, num_decoding) for index in range(num_decoding))
    num_drafts = [min(len(share), limits.max_drafts) for share in shares]
    query_lens = [1 + count for count in num_drafts]
    if prompt_len:
        num_drafts.append(0)
        query_lens.append(prompt_len)
    step = dummy_step(query_lens, page_size, params)
    step.num_drafts = {seq_id: count for seq_id, count in enumerate(num_drafts) if count}
    step.draft_state_pages = {seq_id: [0] * count for seq_id, count in step.num_drafts.items()}
    ends = accumulate(query_lens)
    step.logits_indices = [
        row for end, count in zip(ends, num_drafts, strict=True) for row in range(end - 1 - count, end)
    ]
    if params is not None and step.sampling is not None:
        step.sampling.num_drafts = step.num_drafts
        step.sampling.logits_rows = list(accumulate((1 + count for count in num_drafts[:-1]), initial=0))
    return step


def dummy_drafting(query_lens: list[int], page_size: int, params: SamplingParams | None) -> StepInput:
    """A step in which only the drafter runs, on new sequences of these lengths, and draws two drafts of each."""
    seq_ids = list(range(len(query_lens)))
    page_tables = []
    for seq_id, query_len in enumerate(query_lens):
        page_tables.append(PageTableUpdate(seq_id, CacheGroup.DRAFT, 0, [0] * pages_for(query_len + 1, page_size)))
        page_tables.append(PageTableUpdate(seq_id, CacheGroup.HIDDEN, 0, [0]))
    sampling = None
    if params is not None:
        sampling = SamplingInput(new_sequences=[NewSampledSequence(seq_id, params, 0, 0, 0) for seq_id in seq_ids])
    drafter = DrafterInput(
        num_passes=2,
        seq_ids=seq_ids,
        query_lens=query_lens,
        seq_lens=query_lens,
        num_drafts=[2] * len(seq_ids),
        min_confidences=[0.0] * len(seq_ids),
        input_ids=[0] * sum(query_lens),
    )
    return StepInput(
        released=seq_ids, page_table_updates=page_tables, drafter=drafter, drafter_only=True, sampling=sampling
    )
