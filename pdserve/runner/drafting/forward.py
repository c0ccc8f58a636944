"""One forward pass of a drafter."""

from functools import partial

from torch import Tensor

from pdserve.kernels.interface import BatchLimits, ForwardFn
from pdserve.layers.model import Model
from pdserve.runner.step_input import StepInput
from pdserve.state.pool import StatePool


class DraftForward:
    """A drafter's compiled forward pass, and whatever input it needs beside its batch. A smaller model needs none."""

    lookahead = 0
    """How far beyond a position the token lies that it takes there."""

    def __init__(self, forward: ForwardFn, target_token_ids: Tensor | None = None) -> None:
        self.forward = forward
        self.target_token_ids = target_token_ids  # of each column of its logits, if they are not the target's

    def prepare_first_pass(self, step: StepInput) -> None:
        """Called in every step, after any forward pass of the target, even if the drafter has no part in it."""

    def prepare_next_pass(self, logits_rows: Tensor) -> None:
        """The next pass has one token for each of these rows of the last pass's logits."""


def drafter_limits(limits: BatchLimits) -> BatchLimits:
    """The most that a drafter's batch holds, from the target's limits. It has a row of logits for each sequence."""
    return BatchLimits(limits.max_drafter_tokens, limits.max_seqs, limits.max_pages, limits.max_seq_len)


def model_forward(model: Model, pool: StatePool, limits: BatchLimits) -> DraftForward:
    """That of a smaller model. `pool` is as the drafter sees it."""
    forward: ForwardFn = partial(model.forward, pool)
    if model.uses_only_kernels:
        forward = model.kernels.compile(forward, drafter_limits(limits))
    return DraftForward(forward)
