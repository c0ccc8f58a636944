"""The reference kernels of multi-head latent attention."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import Kernels
from pdserve.kernels.mla import MLAKernels, RopeSlice
from pdserve.kernels.overflow import guarded_queries, keys_or_poison, rows_fit
from pdserve.kernels.reference.moe import stable_topk, unstack_weight
from pdserve.kernels.weights import Norm, PackedWeight

MAX_SCORES = 1 << 24  # held at once


class ReferenceMLA(MLAKernels):
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def write(self, x: Tensor, kv_cache: Tensor, batch: ForwardBatch, norm: Norm, rope: RopeSlice) -> None:
        width = len(norm.weight)
        page_size = kv_cache.shape[3]
        normed = torch.cat([self._kernels.norm(x[:, :width], norm), x[:, width:]], dim=1)
        keys = _apply_rope(normed[:, None], rope)[:, 0]
        state = keys_or_poison(keys, rows_fit(keys, kv_cache.dtype)).to(kv_cache.dtype)
        kv_cache[batch.slot_mapping // page_size, 0, 0, batch.slot_mapping % page_size] = state

    def select_tokens(
        self, q: Tensor, weights: Tensor, kv_cache: Tensor, batch: ForwardBatch, rope: RopeSlice, top_k: int
    ) -> Tensor:
        heads = _apply_rope(q.unflatten(1, (weights.shape[1], -1)), rope)
        out = q.new_full((len(q), top_k), -1)
        for rows, keys, visible in _row_chunks(kv_cache, batch, weights.shape[1]):
            scores = (weights[rows, :, None] * (heads[rows] @ keys.T).relu()).sum(1)
            chosen = stable_topk(scores.masked_fill(~visible, -torch.inf), top_k)
            out[rows, : chosen.shape[1]] = chosen.masked_fill(~visible.gather(1, chosen), -1).float()
        return out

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
        heads = _apply_rope(q.unflatten(1, (len(w_uk.weight), -1)), rope)
        queries = torch.cat([self._each_head(heads[:, :, : rope.start], w_uk), heads[:, :, rope.start :]], dim=2)
        queries = guarded_queries(queries, kv_cache.dtype)
        means = q.new_empty(*heads.shape[:2], w_uk.out_features)
        for rows, keys, visible in _row_chunks(kv_cache, batch, heads.shape[1]):
            if topk_indices is not None:
                chosen = visible.new_zeros(len(visible), 1 + len(keys))
                visible = chosen.scatter(1, 1 + topk_indices[rows].long(), True)[:, 1:]
            scores = (queries[rows] @ keys.T * scale).masked_fill(~visible[:, None], -torch.inf)
            means[rows] = scores.softmax(2) @ keys[:, : w_uk.out_features]
        return self._each_head(means, w_uv).flatten(1)

    def _each_head(self, heads: Tensor, stack: PackedWeight) -> Tensor:
        """Each head's vectors, through that head's weight of the stack."""
        return torch.stack(
            [self._kernels.linear(x, unstack_weight(stack, head)) for head, x in enumerate(heads.unbind(1))], dim=1
        )


def _row_chunks(kv_cache: Tensor, batch: ForwardBatch, heads: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields a few rows of one sequence at a time, with its keys and a mask of those that each row can see."""
    page_size = kv_cache.shape[3]
    starts = batch.query_start_loc.tolist()
    for index, (length, page) in enumerate(zip(batch.seq_lens.tolist(), batch.page_table_starts.tolist(), strict=True)):
        keys = kv_cache[batch.page_table[page : page - (-length // page_size)]].flatten(0, 3)[:length].float()
        step = max(1, MAX_SCORES // (heads * length))
        for start in range(starts[index], starts[index + 1], step):
            rows = slice(start, min(start + step, starts[index + 1]))
            yield rows, keys, torch.arange(length, device=kv_cache.device) <= batch.positions[rows, None]


def _apply_rope(heads: Tensor, rope: RopeSlice) -> Tensor:
    cos, sin = rope.cos_sin[:, None].chunk(2, dim=2)
    width = rope.cos_sin.shape[1]
    before, part, after = heads.split([rope.start, width, heads.shape[2] - rope.start - width], dim=2)
    a, b = (part[:, :, 0::2], part[:, :, 1::2]) if rope.interleaved else part.chunk(2, dim=2)
    return torch.cat([before, a * cos - b * sin, b * cos + a * sin, after], dim=2)
