"""Turns a step's numbers into tensors, and logits into tokens, without waiting for the device."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pdserve.kernels.copies import upload
from pdserve.kernels.interface import BatchLimits, ForwardBatch, LayerDone, ReplayableForward
from pdserve.layers.decoder import Decoder
from pdserve.runner.commands import StepInput, StepOutput
from pdserve.runner.cuda_graphs import CudaGraphRunner
from pdserve.runner.input_packing import PackedInputs
from pdserve.runner.layer_dump import LayerDump
from pdserve.sampling.logprobs import compute_prompt_logprobs
from pdserve.sampling.sampler import SampledBatch
from pdserve.state.pool import StatePool


class ModelRunner:
    def __init__(
        self, decoder: Decoder, pool: StatePool, limits: BatchLimits, *, graphs: bool = False, dump: Path | None = None
    ) -> None:
        self._kernels, self._ranks, self._pool = decoder.kernels, decoder.parallel.tp_group, pool
        self._most = limits.max_seqs
        self._forward = (
            LayerDump(dump, decoder, pool) if dump else decoder.kernels.compile(partial(decoder.forward, pool), limits)
        )
        self.cuda_graphs = CudaGraphRunner(decoder, self._forward, limits) if graphs and not dump else None
        self._batch: ForwardBatch | None = None
        self._samples: list[SampledBatch] = []

    def forward(self, work: StepInput, layer_done: LayerDone | None = None) -> Tensor:
        """The logits, which are valid until the next launch."""
        for arena, page in work.zeros:
            self._pool.zero_page(arena, page)
        for arena, source, target in work.copies:
            self._pool.copy_page(arena, source, target)
        columns = ForwardBatch(*work.batch)  # type: ignore[arg-type]
        if self.cuda_graphs is not None and layer_done is None and 0 < len(columns.input_ids) == len(columns.seq_lens):
            self._batch = self._carry(self.cuda_graphs.load(columns), work.carried)
            return self.cuda_graphs.replay(self._batch)[: len(columns.logits_indices)]
        if isinstance(self._forward, ReplayableForward):
            self._batch = self._carry(self._forward.load(work.batch), work.carried)
            return self._forward(self._batch, layer_done)
        inputs = PackedInputs(columns)
        self._kernels.plan(inputs.host_batch, max(columns.seq_lens, default=0), graph=False)
        self._batch = self._carry(inputs.to_device(self._kernels.device), work.carried)
        return self._forward(self._batch, layer_done)

    def sample(self, work: StepInput, logits: Tensor) -> Callable[[], StepOutput]:
        """Call the result once the device has caught up."""
        draws = []
        for first, choices in work.draws:
            draws += [first, *(first._replace(choice=first.choice + more) for more in range(1, choices))]
        # Each choice takes a copy of its row, and there is memory for as many rows as a step has sequences.
        slabs = (draws[first : first + self._most] for first in range(0, len(draws), self._most))
        self._samples = samples = [SampledBatch(self._kernels, logits, slab, self._batch) for slab in slabs]
        scores = [compute_prompt_logprobs(logits, scoring) for scoring in work.scorings]
        return lambda: StepOutput([token for sample in samples for token in sample.tokens()], [get() for get in scores])

    def _carry(self, batch: ForwardBatch, carried: list[tuple[int, int]]) -> ForwardBatch:
        """Fill in the tokens that the last step drew, and that no host has seen yet."""
        if carried:
            rows, draws = upload(torch.from_numpy(np.array(carried, np.int64).T.copy()), self._kernels.device)
            drawn = batch.input_ids.new_empty(len(rows))
            if ids := [sample.ids for sample in self._samples]:
                torch.gather(ids[0] if len(ids) == 1 else torch.cat(ids), 0, draws, out=drawn)
            batch.input_ids.scatter_(0, rows, self._ranks.broadcast(drawn))
        return batch
