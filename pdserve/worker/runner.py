"""Turns the scheduler's steps into tensors, and logits into tokens."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from pdserve.kernels.interface import Batch, LayerDone, Limits
from pdserve.layers.decoder import Decoder
from pdserve.sampling.params import Token
from pdserve.sampling.sampler import Draw, sample
from pdserve.scheduler import Step
from pdserve.state.pool import Pool


class Runner:
    """Launching and collecting are separate calls, so that a device can compute in between."""

    def __init__(self, decoder: Decoder, pool: Pool, limits: Limits) -> None:
        self._kernels, self._pool = decoder.kernels, pool
        self._forward = decoder.kernels.compile(partial(decoder.forward, pool), limits)

    def launch(self, step: Step, layer_done: LayerDone | None = None) -> Tensor:
        if step.blank_pages:
            self._pool.zero(step.blank_pages)
        return self._forward(_batch(step, self._pool.layout.page_size), layer_done)

    def collect(self, step: Step, logits: Tensor) -> list[Token]:
        """A token for each choice of each entry, in order."""
        draws = [
            Draw(row, s.request.params, s.seed, choice, s.tokens, len(s.request.prompt))
            for row, (s, _, _, choices) in enumerate(entry for entry in step.entries if entry.choices)
            for choice in choices
        ]
        return sample(self._kernels, logits, draws)


def _batch(step: Step, page_size: int) -> Batch:
    columns: list[list[int]] = [[], [], [], [0], [], [], [], []]
    tokens, positions, slots, starts, lengths, page_starts, pages, outputs = columns
    for sequence, start, stop, choices in step.entries:
        tokens += sequence.tokens[start:stop]
        positions += range(start, stop)
        slots += [sequence.pages[at // page_size] * page_size + at % page_size for at in range(start, stop)]
        starts.append(len(tokens))
        lengths.append(stop)
        page_starts.append(len(pages))
        pages += sequence.pages
        if choices:
            outputs.append(len(tokens) - 1)
    return Batch(*(torch.from_numpy(np.array(column, dtype=np.int32)) for column in columns))
