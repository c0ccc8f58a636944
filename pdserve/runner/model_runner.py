"""Runs a step on one rank: builds its tensors, runs the forward pass and samples, without waiting for the device."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pdserve.kernels.copies import upload
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import BatchLimits, ForwardFn, LayerDone
from pdserve.layers.model import Model
from pdserve.runner.commands import StepOutput
from pdserve.runner.cuda_graphs import CudaGraphRunner
from pdserve.runner.drafting.drafter import Drafter
from pdserve.runner.drafting.forward import make_draft_forward
from pdserve.runner.drafting.load import LoadedDrafter
from pdserve.runner.input_batch import InputBatch
from pdserve.runner.input_packing import load_batch
from pdserve.runner.layer_dump import LayerDump
from pdserve.runner.step_input import StepInput
from pdserve.sampling.logprobs import compute_prompt_logprobs
from pdserve.sampling.sampler import SampledBatch, Sampler
from pdserve.state.pool import StatePool


def compiled_forward(decoder: Model, pool: StatePool, limits: BatchLimits) -> ForwardFn:
    """The model's forward pass, compiled if it can be. A recording would leave out a model's own torch operations."""
    forward = partial(decoder.forward, pool)
    return decoder.kernels.compile(forward, limits) if decoder.uses_only_kernels else forward


class ModelRunner:
    """A rank's shard of the model with its pool. `execute` runs a step: `forward`, `sample` and any drafter."""

    def __init__(
        self,
        decoder: Model,
        pool: StatePool,
        limits: BatchLimits,
        *,
        drafter: LoadedDrafter | None = None,
        use_cuda_graphs: bool = False,
        dump_path: Path | None = None,
    ) -> None:
        """With `dump_path`, each layer's output is saved, and the forward pass is neither compiled nor captured."""
        self._kernels = decoder.kernels
        self._tp_group = decoder.parallel.tp_group
        self._pool = pool
        self.input_batch = InputBatch(pool.layout.page_size)
        self.sampler = Sampler(decoder.kernels, limits.max_seqs + limits.max_draft_tokens)
        self.drafter: Drafter | None = None
        if drafter is not None:
            draft_forward = make_draft_forward(drafter, decoder, pool, limits, self.input_batch)
            decoder = draft_forward.target
            self.drafter = Drafter(draft_forward, drafter.info, decoder, self.input_batch, self.sampler)
            if use_cuda_graphs and dump_path is None and draft_forward.uses_only_kernels:
                self.drafter.capture_graphs(limits)
        self.cuda_graphs: CudaGraphRunner | None = None
        if dump_path is not None:
            self._forward: ForwardFn = LayerDump(dump_path, decoder, pool)
        else:
            self._forward = compiled_forward(decoder, pool, limits)
            if use_cuda_graphs:
                self.cuda_graphs = CudaGraphRunner(decoder.kernels, self._forward, limits, decoder.vocab_size)
        self._last_sampled: SampledBatch | None = None

    def execute(self, step: StepInput, layer_done: LayerDone | None = None) -> Callable[[], StepOutput]:
        """Launches a whole step. On the rank that samples, call the result once the device has caught up."""
        read_samples: Callable[[], StepOutput] = partial(StepOutput, [])
        if step.drafter_only:
            self._update_pages(step)
            if step.sampling is not None:
                self.sampler.update(step.sampling)
        else:
            logits = self.forward(step, layer_done)
            if step.sampling is not None:
                read_samples = self.sample(step, logits)
        if self.drafter is None:
            return read_samples
        read_drafts = self.drafter.run(step, layer_done)
        return (lambda: StepOutput([], drafts=read_drafts())) if step.drafter_only else read_samples

    def forward(self, step: StepInput, layer_done: LayerDone | None = None) -> Tensor:
        """Launches the step's forward pass. Returns its logits, which are valid until the next call."""
        self._update_pages(step)
        columns = self.input_batch.build(step)

        # A CUDA graph takes only one token and any drafts of each sequence, and cannot stop for a hand-over.
        is_decode = len(step.input_ids) == len(step.seq_ids) + sum(step.num_drafts.values())
        if self.cuda_graphs is not None and is_decode and self.cuda_graphs.fits(columns) and layer_done is None:
            self._batch = self.cuda_graphs.load(columns)
            self._fill_future_tokens(self._batch, step)
            return self.cuda_graphs.replay(self._batch)[: len(step.logits_indices)]

        self._batch = load_batch(columns, self._forward, self._kernels)
        self._fill_future_tokens(self._batch, step)
        return self._forward(self._batch, layer_done)

    def sample(self, step: StepInput, logits: Tensor) -> Callable[[], StepOutput]:
        """Launches the sampling for the last `forward`. Call the result once the device has caught up."""
        assert step.sampling is not None
        sampled = self._last_sampled = self.sampler.sample(logits, step.sampling, self._batch)
        prompt_logprobs = [compute_prompt_logprobs(logits, request) for request in step.sampling.prompt_logprobs]

        def read_output() -> StepOutput:
            tokens = [] if sampled is None else sampled.tokens()
            return StepOutput(tokens, [read() for read in prompt_logprobs])

        return read_output

    def forget(self, seq_ids: Sequence[int]) -> None:
        """Drops the page tables and the sampling state of sequences that have been released."""
        self.input_batch.forget(seq_ids)
        self.sampler.forget(seq_ids)

    def _update_pages(self, step: StepInput) -> None:
        """Applies a step's changes to the page tables and to the pages themselves."""
        if step.released:
            self.forget(step.released)
        self.input_batch.update(step.page_table_updates)
        for cache_group, page in step.pages_to_zero:
            self._pool.zero_page(cache_group, page)
        for cache_group, source, target in step.pages_to_copy:
            self._pool.copy_page(cache_group, source, target)

    def _fill_future_tokens(self, batch: ForwardBatch, step: StepInput) -> None:
        """Puts tokens that the last step sampled or drafted, and no host has seen, into `input_ids` on the device."""
        if step.future_drafts:
            assert self.drafter is not None
            rows, *indices = self._upload_columns(step.future_drafts)
            source = self.drafter.last_drafts
        elif step.future_tokens:
            rows, *indices = self._upload_columns(step.future_tokens)
            source = None if self._last_sampled is None else self._last_sampled.token_ids
        else:
            return
        token_ids = batch.input_ids.new_empty(len(rows))
        if source is not None:  # on the rank that samples. The others get them from it.
            token_ids.copy_(source[tuple(indices)])
        batch.input_ids.scatter_(0, rows, self._tp_group.broadcast(token_ids))

    def _upload_columns(self, entries: Sequence[tuple[int, ...]]) -> Tensor:
        return upload(torch.from_numpy(np.array(entries, np.int64).T.copy()), self._kernels.device)
