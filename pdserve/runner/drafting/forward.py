"""One forward pass of a drafter: of a smaller model, or of a head."""

from functools import partial

import torch
from torch import Tensor

from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import BatchLimits, ForwardFn, LayerDone
from pdserve.layers.decoder import Decoder
from pdserve.layers.draft_head import DraftHead
from pdserve.layers.model import Model
from pdserve.models.drafters.loader import LoadedHead
from pdserve.runner.drafting.hidden_states import RowBuffer, TargetHiddenStates
from pdserve.runner.drafting.load import LoadedDrafter
from pdserve.runner.input_batch import InputBatch
from pdserve.runner.step_input import StepInput
from pdserve.state.pool import StatePool


class DraftForward:
    """A drafter's compiled forward pass, and whatever input it needs beside its batch."""

    forward: ForwardFn
    target: Model  # whose forward pass must be run in place of the plain target's
    vocab_size: int  # the columns of its logits
    target_token_ids: Tensor | None = None  # of each of those, if they are not the target's
    uses_only_kernels = True
    lookahead = 0  # how far beyond a position the token lies that it takes there

    def prepare_first_pass(self, step: StepInput) -> None:
        """Called in every step, after any forward pass of the target, even if the drafter has no part in it."""

    def prepare_next_pass(self, logits_rows: Tensor) -> None:
        """The next pass has one token for each of these rows of the last pass's logits."""


class ModelForward(DraftForward):
    """That of a smaller model, which takes nothing from the target."""

    def __init__(self, model: Model, target: Model, pool: StatePool, limits: BatchLimits) -> None:
        self.target = target
        self.vocab_size = model.vocab_size
        self.uses_only_kernels = model.uses_only_kernels
        self.forward = partial(model.forward, pool)
        if model.uses_only_kernels:
            self.forward = model.kernels.compile(self.forward, _drafter_limits(limits))


class HeadForward(DraftForward):
    """That of a head. Its first pass takes the target's hidden states, and each later one those of the pass before."""

    lookahead = 1

    def __init__(
        self, head: DraftHead, target: Decoder, pool: StatePool, limits: BatchLimits, input_batch: InputBatch
    ) -> None:
        self._head = head
        self._pool = pool
        self._target_states = TargetHiddenStates(head, pool, input_batch, limits.max_tokens)
        self._inputs = RowBuffer(head, limits.max_drafter_tokens)
        self._outputs = RowBuffer(head, limits.max_seqs)
        self.target = self._target_states.taken_from(target)
        self.vocab_size = target.vocab_size
        if head.target_token_ids is not None:
            self.target_token_ids = head.target_token_ids.long()
            self.vocab_size = len(head.target_token_ids)
        self.forward = head.kernels.compile(self._run, _drafter_limits(limits))

    def prepare_first_pass(self, step: StepInput) -> None:
        if step.drafter is not None:
            self._target_states.gather(step, step.drafter, self._inputs.rows)
        self._target_states.save(step)

    def prepare_next_pass(self, logits_rows: Tensor) -> None:
        torch.index_select(self._outputs.rows, 0, logits_rows, out=self._inputs.rows[: len(logits_rows)])

    def _run(self, batch: ForwardBatch, layer_done: LayerDone | None) -> Tensor:
        output = self._head.forward(self._pool, batch, self._inputs.read(batch.input_ids))
        self._outputs.write(output.hidden_states)
        return output.logits


def make_draft_forward(
    drafter: LoadedDrafter, target: Model, pool: StatePool, limits: BatchLimits, input_batch: InputBatch
) -> DraftForward:
    """`pool`, `limits` and `input_batch` are the target's."""
    own_pool = pool.for_drafter(target.local_layers.stop)
    if not isinstance(drafter.model, LoadedHead):
        return ModelForward(drafter.model.decoder, target, own_pool, limits)
    assert isinstance(target, Decoder)
    return HeadForward(drafter.model.head, target, own_pool, limits, input_batch)


def _drafter_limits(limits: BatchLimits) -> BatchLimits:
    """The most that a drafter's batch holds, from the target's limits. It has a row of logits for each sequence."""
    return BatchLimits(limits.max_drafter_tokens, limits.max_seqs, limits.max_pages, limits.max_seq_len)
