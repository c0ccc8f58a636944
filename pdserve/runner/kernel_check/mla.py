"""The checks of multi-head latent attention (MLA) and of the indexer that makes it sparse."""

from dataclasses import replace

import torch
from torch import Tensor

from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.mla import MLAKernels, RopeSlice
from pdserve.kernels.reference.moe import unstack_weight
from pdserve.kernels.reference.quantized import round_inputs
from pdserve.kernels.weights import Norm, PackedWeight
from pdserve.runner.kernel_check.batches import CheckStep
from pdserve.runner.kernel_check.checker import CheckGroup, checks, for_reference

SCORE_SPREAD = 1.5  # the standard deviation of attention's scores. Rounded queries cost in proportion to it.
MIN_GAIN = 1e-3  # a weight of zeros must not make the queries overflow


class MLAChecks(CheckGroup, MLAKernels):
    @checks("latent.write")
    def write(self, x: Tensor, kv_cache: Tensor, batch: ForwardBatch, norm: Norm, rope: RopeSlice) -> None:
        checker = self.checker
        step, kv_cache = checker.writing_step(kv_cache)
        x = checker.like(x, step.rows, scale=2.0) + 1
        norm = checker.norm_like(norm)
        rope = rope._replace(cos_sin=checker.rotation_like(rope.cos_sin, step.rows))
        expected_pool = kv_cache.to(torch.float32, copy=True)
        checker.reference.mla.write(step.real(x), expected_pool, step.unpadded, norm, _real(step, rope))
        checker.kernels.mla.write(x, kv_cache, step.batch, norm, rope)
        checker.compare(kv_cache, expected_pool, step, stored_as=kv_cache.dtype)

    @checks("latent.select")
    def select_tokens(
        self, q: Tensor, weights: Tensor, kv_cache: Tensor, batch: ForwardBatch, rope: RopeSlice, top_k: int
    ) -> Tensor:
        """Inputs are small integers and angles are quarter turns. So scores are exact, and the choice must be equal."""
        checker = self.checker
        kv_cache = checker.integers(-2, 3, checker.pool_pages, *kv_cache.shape[1:], dtype=kv_cache.dtype)
        for step in checker.steps(checker.sizes.attention):
            queries = checker.integers(-2, 3, step.rows, q.shape[1], dtype=q.dtype)
            head_weights = checker.integers(-1, 3, step.rows, weights.shape[1], dtype=weights.dtype)
            rope = rope._replace(cos_sin=checker.quarter_turns_like(rope.cos_sin, step.rows))

            real_inputs = step.real(queries), step.real(head_weights)
            expected = checker.reference.mla.select_tokens(
                *real_inputs, for_reference(kv_cache), step.unpadded, _real(step, rope), top_k
            )
            actual = checker.kernels.mla.select_tokens(queries, head_weights, kv_cache, step.batch, rope, top_k)
            checker.compare_exactly(step.real(actual), expected, step)
        return actual

    @checks("latent.attention")
    def attention(
        self,
        q: Tensor,
        kv_cache: Tensor,
        batch: ForwardBatch,
        rope: RopeSlice,
        w_uk: PackedWeight,
        w_uv: PackedWeight,
        scale: float,
        topk_indices: Tensor | None = None,
    ) -> Tensor:
        checker = self.checker
        kv_cache = checker.like(kv_cache, checker.pool_pages)
        stacks = self._stack_like(w_uk), self._stack_like(w_uv)
        for step in checker.steps(checker.sizes.attention):
            queries = checker.like(q, step.rows, scale=SCORE_SPREAD / (scale * kv_cache.shape[4] ** 0.5))
            if w_uk.scheme is not None:
                self._suit_queries(queries, w_uk)
            rope = rope._replace(cos_sin=checker.rotation_like(rope.cos_sin, step.rows))
            chosen = None if topk_indices is None else checker.selection(step, topk_indices.shape[1])
            real_chosen = None if chosen is None else step.real(chosen)

            expected = checker.reference.mla.attention(
                step.real(queries),
                for_reference(kv_cache),
                step.unpadded,
                _real(step, rope),
                *stacks,
                scale,
                real_chosen,
            )
            actual = checker.kernels.mla.attention(queries, kv_cache, step.batch, rope, *stacks, scale, chosen)
            heads = step.real(actual).reshape(-1, w_uv.out_features)
            checker.compare(heads, expected.reshape(-1, w_uv.out_features), step, stored_as=w_uv.input_rounding.dtype)
        return actual

    def _stack_like(self, stack: PackedWeight) -> PackedWeight:
        """Random weights that keep their input's size. The model's own would decide how sharp the scores are."""
        if stack.scheme is not None:  # see `_suit_queries`
            return stack
        checker = self.checker
        weight = checker.like(stack.weight, scale=stack.in_features**-0.5)
        scale = None if stack.scale is None else checker.like(stack.scale, scale=0.1) + 1
        bias = None if stack.bias is None else checker.like(stack.bias, scale=0.1)
        return replace(stack, weight=weight, scale=scale, bias=bias)

    def _suit_queries(self, queries: Tensor, w_uk: PackedWeight) -> None:
        """A quantized stack is the model's own. So this sizes the part of each head that it takes, and rounds it."""
        checker = self.checker
        product = checker.reference.linear(checker.random(16, w_uk.in_features), unstack_weight(w_uk, 0))
        gain = product.square().mean().sqrt().clamp(min=MIN_GAIN)
        parts = queries.view(len(queries) * len(w_uk.weight), -1)[:, : w_uk.in_features]
        parts.copy_(round_inputs(parts / gain, w_uk.input_rounding))


def _real(step: CheckStep, rope: RopeSlice) -> RopeSlice:
    return rope._replace(cos_sin=step.real(rope.cos_sin))
