"""Turns a step's numbers into tensors, and logits into tokens."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from pdserve.kernels.interface import Batch, LayerDone, Limits
from pdserve.layers.decoder import Decoder
from pdserve.rank.orders import Work
from pdserve.sampling.params import Token
from pdserve.sampling.sampler import sample
from pdserve.state.pool import Pool


class Runner:
    """Launching and collecting are separate calls, so that a device can compute in between."""

    def __init__(self, decoder: Decoder, pool: Pool, limits: Limits) -> None:
        self._kernels, self._pool = decoder.kernels, pool
        self._forward = decoder.kernels.compile(partial(decoder.forward, pool), limits)

    def launch(self, work: Work, layer_done: LayerDone | None = None) -> Tensor:
        for arena, page in work.zeros:
            self._pool.zero(arena, page)
        for arena, source, target in work.copies:
            self._pool.copy(arena, source, target)
        return self._forward(
            Batch(*(torch.from_numpy(np.array(column, np.int32)) for column in work.batch)), layer_done
        )

    def collect(self, work: Work, logits: Tensor) -> list[Token]:
        draws = []
        for first, choices in work.draws:
            draws += [first, *(first._replace(choice=first.choice + more) for more in range(1, choices))]
        return sample(self._kernels, logits, draws)
