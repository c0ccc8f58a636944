"""The checks of compressed attention: its compressor, its indexer, attention and the grouped output projection."""

from dataclasses import replace

import torch
from torch import Tensor

from pdserve.kernels.compressed import CompressedKernels, Entries, WindowAttention
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.weights import Norm, PackedWeight
from pdserve.runner.kernel_check.batches import PADDING, make_step
from pdserve.runner.kernel_check.checker import CheckGroup, checks, for_reference
from pdserve.state.layout import pages_for


class CompressedChecks(CheckGroup, CompressedKernels):
    @checks("compressed.compress")
    def compress(self, x: Tensor, entries: Entries, batch: ForwardBatch) -> None:
        """One token ends the first block, one follows a block's end, and a chunk crosses the end of the second."""
        checker = self.checker
        ratio = entries.compressor.ratio
        rows = checker.sizes.rows[-1] + 2
        sequences = [(1, ratio), (1, ratio + 1), (rows, 2 * ratio - 2 + rows), PADDING]
        pages = sum(pages_for(length, checker.page_size) for _, length in sequences) + 1
        step = make_step(sequences, checker.page_size, pages, checker.device, own_pages=True)

        compressor = entries.compressor
        norm = Norm(checker.like(compressor.norm.weight), compressor.norm.eps)
        compressor = replace(compressor, position_bias=checker.like(compressor.position_bias), norm=norm)
        actual = Entries(compressor, checker.like(entries.inputs, pages), checker.like(entries.slices, pages))
        expected = Entries(compressor, actual.inputs.clone(), actual.slices.to(torch.float32, copy=True))
        x = checker.like(x, step.rows)
        checker.reference.compressed.compress(step.real(x), expected, step.unpadded)
        checker.kernels.compressed.compress(x, actual, step.batch)
        checker.compare(actual.inputs, expected.inputs.float(), step, stored_as=actual.inputs.dtype)
        # A slice has too few numbers to measure an error against, so whole pages are compared.
        checker.compare(actual.slices.flatten(1), expected.slices.flatten(1), step, stored_as=actual.slices.dtype)

    @checks("compressed.select")
    def select_entries(
        self, q: Tensor, weights: Tensor, entries: Entries, batch: ForwardBatch, cos_sin: Tensor, top_k: int
    ) -> Tensor:
        """Inputs are small integers and angles are quarter turns. So scores are exact, and the choice must be equal."""
        checker = self.checker
        inputs, slices = (
            checker.integers(-2, 3, checker.pool_pages, *cache.shape[1:], dtype=cache.dtype)
            for cache in (entries.inputs, entries.slices)
        )
        entries = Entries(entries.compressor, inputs, slices)
        for step in checker.steps(checker.sizes.attention):
            queries = checker.integers(-2, 3, step.rows, q.shape[1], dtype=q.dtype)
            head_weights = checker.integers(-1, 3, step.rows, weights.shape[1], dtype=weights.dtype)
            turns = checker.quarter_turns_like(cos_sin, step.rows)
            real_inputs = step.real(queries), step.real(head_weights)
            expected = checker.reference.compressed.select_entries(
                *real_inputs, _for_reference(entries), step.unpadded, step.real(turns), top_k
            )
            actual = checker.kernels.compressed.select_entries(queries, head_weights, entries, step.batch, turns, top_k)
            checker.compare_exactly(step.real(actual), expected, step)
        return actual

    @checks("compressed.attention")
    def attention(
        self,
        q: Tensor,
        window_cache: Tensor,
        batch: ForwardBatch,
        cos_sin: Tensor,
        settings: WindowAttention,
        entries: Entries | None = None,
        topk_indices: Tensor | None = None,
    ) -> Tensor:
        checker = self.checker
        pages = checker.pool_pages
        dim = window_cache.shape[4]
        window_cache = checker.like(window_cache, pages)
        settings = settings._replace(sinks=checker.like(settings.sinks, scale=2.0))
        plain_entries = None
        if entries is not None:
            entries = Entries(
                entries.compressor, checker.like(entries.inputs, pages), checker.like(entries.slices, pages)
            )
            plain_entries = _for_reference(entries)
        for step in checker.steps(checker.sizes.attention):
            queries = checker.like(q, step.rows, scale=3.0)
            rotation = checker.rotation_like(cos_sin, step.rows)
            chosen = None
            if entries is not None and topk_indices is not None:
                chosen = checker.selection(step, topk_indices.shape[1], entries.compressor.ratio)

            expected = checker.reference.compressed.attention(
                step.real(queries),
                for_reference(window_cache),
                step.unpadded,
                step.real(rotation),
                settings,
                plain_entries,
                None if chosen is None else step.real(chosen),
            )
            actual = checker.kernels.compressed.attention(
                queries, window_cache, step.batch, rotation, settings, entries, chosen
            )
            checker.compare(step.real(actual).reshape(-1, dim), expected.reshape(-1, dim), step)
        return actual

    @checks("compressed.grouped_linear")
    def grouped_linear(self, x: Tensor, stack: PackedWeight) -> Tensor:
        checker = self.checker
        counts = list(checker.sizes.rows if stack.scheme is None else checker.sizes.quantized_rows)
        parts = checker.inputs_like(x[:, : stack.in_features], counts[-1] * len(stack.weight), stack)
        x = parts.reshape(counts[-1], -1)
        expected = checker.reference.compressed.grouped_linear(x.float(), stack)
        grouped_linear = checker.kernels.compressed.grouped_linear
        return checker.compare_by_rows(lambda n: grouped_linear(x[:n], stack), expected, counts)


def _for_reference(entries: Entries) -> Entries:
    return entries._replace(slices=for_reference(entries.slices))
