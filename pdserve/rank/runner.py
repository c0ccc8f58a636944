"""Turns a step's numbers into tensors, and logits into tokens, without waiting for the device."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pdserve.kernels.copies import upload
from pdserve.kernels.interface import Batch, LayerDone, Limits, Replay
from pdserve.layers.decoder import Decoder
from pdserve.rank.dump import Dump
from pdserve.rank.graphs import Graphs
from pdserve.rank.inputs import Inputs
from pdserve.rank.orders import Drawn, Work
from pdserve.sampling.logprobs import score
from pdserve.sampling.sampler import Sample
from pdserve.state.pool import Pool


class Runner:
    def __init__(
        self, decoder: Decoder, pool: Pool, limits: Limits, *, graphs: bool = False, dump: Path | None = None
    ) -> None:
        self._kernels, self._ranks, self._pool = decoder.kernels, decoder.place.tensor, pool
        self._most = limits.sequences
        self._forward = (
            Dump(dump, decoder, pool) if dump else decoder.kernels.compile(partial(decoder.forward, pool), limits)
        )
        self.graphs = Graphs(decoder, self._forward, limits) if graphs and not dump else None
        self._batch: Batch | None = None
        self._samples: list[Sample] = []

    def launch(self, work: Work, layer_done: LayerDone | None = None) -> Tensor:
        """The logits, which are valid until the next launch."""
        for arena, page in work.zeros:
            self._pool.zero(arena, page)
        for arena, source, target in work.copies:
            self._pool.copy(arena, source, target)
        columns = Batch(*work.batch)  # type: ignore[arg-type]
        if self.graphs is not None and layer_done is None and 0 < len(columns.tokens) == len(columns.lengths):
            self._batch = self._carry(self.graphs.load(work.batch), work.carried)
            return self.graphs.replay(self._batch)[: len(columns.outputs)]
        if isinstance(self._forward, Replay):
            self._batch = self._carry(self._forward.load(work.batch), work.carried)
            return self._forward(self._batch, layer_done)
        inputs = Inputs(work.batch)
        self._kernels.plan(inputs.batch, max(columns.lengths, default=0), graph=False)
        self._batch = self._carry(inputs.on(self._kernels.device), work.carried)
        return self._forward(self._batch, layer_done)

    def draw(self, work: Work, logits: Tensor) -> Callable[[], Drawn]:
        """Call the result once the device has caught up."""
        draws = []
        for first, choices in work.draws:
            draws += [first, *(first._replace(choice=first.choice + more) for more in range(1, choices))]
        # Each choice takes a copy of its row, and there is memory for as many rows as a step has sequences.
        slabs = (draws[first : first + self._most] for first in range(0, len(draws), self._most))
        self._samples = samples = [Sample(self._kernels, logits, slab, self._batch) for slab in slabs]
        scores = [score(logits, scoring) for scoring in work.scorings]
        return lambda: Drawn([token for sample in samples for token in sample.tokens()], [get() for get in scores])

    def _carry(self, batch: Batch, carried: list[tuple[int, int]]) -> Batch:
        """Fill in the tokens that the last step drew, and that no host has seen yet."""
        if carried:
            rows, draws = upload(torch.from_numpy(np.array(carried, np.int64).T.copy()), self._kernels.device)
            drawn = batch.tokens.new_empty(len(rows))
            if ids := [sample.ids for sample in self._samples]:
                torch.gather(ids[0] if len(ids) == 1 else torch.cat(ids), 0, draws, out=drawn)
            batch.tokens.scatter_(0, rows, self._ranks.spread(drawn))
        return batch
