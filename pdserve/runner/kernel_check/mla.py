"""The checks of multi-head latent attention (MLA) and of the indexer that makes it sparse."""

from dataclasses import replace

import torch
from torch import Tensor

from pdserve.kernels.interface import ForwardBatch, Norm, PackedWeight
from pdserve.kernels.mla import MLAKernels, RopeSlice
from pdserve.runner.kernel_check.batches import CheckStep
from pdserve.runner.kernel_check.checker import CheckGroup, checks, for_reference

SCORE_SPREAD = 1.5  # the standard deviation of attention's scores. Rounded queries cost in proportion to it.


class MLAChecks(CheckGroup, MLAKernels):
    @checks("latent.write")
    def write(self, x: Tensor, pool: Tensor, batch: ForwardBatch, norm: Norm, turn: RopeSlice) -> None:
        checker = self.checker
        step, pool = checker.writing_step(pool)
        x, norm = checker.like(x, step.rows, scale=2.0) + 1, checker.norm_like(norm)
        turn = turn._replace(cos_sin=checker.rotation_like(turn.cos_sin, step.rows))
        expected_pool = pool.to(torch.float32, copy=True)
        checker.reference.mla.write(step.real(x), expected_pool, step.unpadded, norm, _real(step, turn))
        checker.kernels.mla.write(x, pool, step.batch, norm, turn)
        checker.compare(pool, expected_pool, step, stored_as=pool.dtype)

    @checks("latent.select")
    def select_tokens(
        self, q: Tensor, weights: Tensor, pool: Tensor, batch: ForwardBatch, turn: RopeSlice, top_k: int
    ) -> Tensor:
        """Inputs are small integers and angles are quarter turns. So scores are exact, and the choice must be equal."""
        checker = self.checker
        pool = checker.integers(-2, 3, checker.pool_pages, *pool.shape[1:], dtype=pool.dtype)
        for step in checker.steps(checker.sizes.attention):
            queries = checker.integers(-2, 3, step.rows, q.shape[1], dtype=q.dtype)
            head_weights = checker.integers(-1, 3, step.rows, weights.shape[1], dtype=weights.dtype)
            angles = checker.integers(0, 4, step.rows, turn.cos_sin.shape[1] // 2) * (torch.pi / 2)
            turn = turn._replace(cos_sin=torch.cat([angles.cos(), angles.sin()], dim=1).round())

            real_inputs = step.real(queries), step.real(head_weights)
            expected = checker.reference.mla.select_tokens(
                *real_inputs, for_reference(pool), step.unpadded, _real(step, turn), top_k
            )
            actual = checker.kernels.mla.select_tokens(queries, head_weights, pool, step.batch, turn, top_k)
            checker.compare_exactly(step.real(actual), expected, step)
        return actual

    @checks("latent.attention")
    def attention(
        self,
        q: Tensor,
        pool: Tensor,
        batch: ForwardBatch,
        turn: RopeSlice,
        absorb: PackedWeight,
        expand: PackedWeight,
        scale: float,
        selection: Tensor | None = None,
    ) -> Tensor:
        checker = self.checker
        pool = checker.like(pool, checker.pool_pages)
        stacks = self._stack_like(absorb), self._stack_like(expand)
        for step in checker.steps(checker.sizes.attention):
            queries = checker.like(q, step.rows, scale=SCORE_SPREAD / (scale * pool.shape[4] ** 0.5))
            turn = turn._replace(cos_sin=checker.rotation_like(turn.cos_sin, step.rows))
            chosen = None if selection is None else self._selection(step, selection.shape[1])
            real_chosen = None if chosen is None else step.real(chosen)

            expected = checker.reference.mla.attention(
                step.real(queries), for_reference(pool), step.unpadded, _real(step, turn), *stacks, scale, real_chosen
            )
            actual = checker.kernels.mla.attention(queries, pool, step.batch, turn, *stacks, scale, chosen)
            checker.compare(
                step.real(actual).reshape(-1, expand.out_features), expected.reshape(-1, expand.out_features), step
            )
        return actual

    def _stack_like(self, stack: PackedWeight) -> PackedWeight:
        """Random weights that keep their input's size. The model's own would decide how sharp the scores are."""
        checker = self.checker
        weight = checker.like(stack.weight, scale=stack.in_features**-0.5)
        scale = None if stack.scale is None else checker.like(stack.scale, scale=0.1) + 1
        bias = None if stack.bias is None else checker.like(stack.bias, scale=0.1)
        return replace(stack, weight=weight, scale=scale, bias=bias)

    def _selection(self, step: CheckStep, top_k: int) -> Tensor:
        """For each row, random positions up to its own in rising order, and then -1s. Padding selects nothing."""
        checker, positions = self.checker, step.unpadded.positions[:, None]
        width = max(top_k, step.max_seq_len)
        is_later = torch.arange(width, device=checker.device) > positions
        scores = checker.random(len(positions), width).masked_fill(is_later, -torch.inf)
        chosen = scores.topk(top_k).indices.sort().values
        selection = torch.full((step.rows, top_k), -1.0, device=checker.device)
        selection[: len(positions)] = chosen.masked_fill(chosen > positions, -1)
        return selection


def _real(step: CheckStep, turn: RopeSlice) -> RopeSlice:
    return turn._replace(cos_sin=step.real(turn.cos_sin))
