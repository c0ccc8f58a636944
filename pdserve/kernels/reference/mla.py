"""The torch twins of the latent kernels."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pdserve.kernels.interface import ForwardBatch, Kernels, Norm, PackedWeight
from pdserve.kernels.mla import MLAKernels, RopeSlice
from pdserve.kernels.overflow import guarded_queries, keys_or_poison, rows_fit
from pdserve.kernels.reference.moe import topk_indices, unstack_weight

SCORES = 1 << 24  # held at once


class ReferenceMLA(MLAKernels):
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def write(self, x: Tensor, pool: Tensor, batch: ForwardBatch, norm: Norm, turn: RopeSlice) -> None:
        width, page_size = len(norm.weight), pool.shape[3]
        normed = torch.cat([self._kernels.norm(x[:, :width], norm), x[:, width:]], dim=1)
        keys = _turned(normed[:, None], turn)[:, 0]
        state = keys_or_poison(keys, rows_fit(keys, pool.dtype)).to(pool.dtype)
        pool[batch.slot_mapping // page_size, 0, 0, batch.slot_mapping % page_size] = state

    def select_tokens(
        self, q: Tensor, weights: Tensor, pool: Tensor, batch: ForwardBatch, turn: RopeSlice, top_k: int
    ) -> Tensor:
        heads, out = _turned(q.unflatten(1, (weights.shape[1], -1)), turn), q.new_full((len(q), top_k), -1)
        for rows, keys, visible in _runs(pool, batch, weights.shape[1]):
            scores = (weights[rows, :, None] * (heads[rows] @ keys.T).relu()).sum(1)
            chosen = topk_indices(scores.masked_fill(~visible, -torch.inf), top_k)
            out[rows, : chosen.shape[1]] = chosen.masked_fill(~visible.gather(1, chosen), -1).float()
        return out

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
        heads = _turned(q.unflatten(1, (len(absorb.weight), -1)), turn)
        queries = torch.cat([self._each_head(heads[:, :, : turn.start], absorb), heads[:, :, turn.start :]], dim=2)
        queries = guarded_queries(queries, pool.dtype)
        means = q.new_empty(*heads.shape[:2], absorb.out_features)
        for rows, keys, visible in _runs(pool, batch, heads.shape[1]):
            if selection is not None:
                chosen = visible.new_zeros(len(visible), 1 + len(keys))
                visible = chosen.scatter(1, 1 + selection[rows].long(), True)[:, 1:]
            scores = (queries[rows] @ keys.T * scale).masked_fill(~visible[:, None], -torch.inf)
            means[rows] = scores.softmax(2) @ keys[:, : absorb.out_features]
        return self._each_head(means, expand).flatten(1)

    def _each_head(self, heads: Tensor, stack: PackedWeight) -> Tensor:
        return torch.stack(
            [self._kernels.linear(x, unstack_weight(stack, head)) for head, x in enumerate(heads.unbind(1))], dim=1
        )


def _runs(pool: Tensor, batch: ForwardBatch, heads: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some rows of one sequence, its keys, and which of those each row sees."""
    page_size, starts = pool.shape[3], batch.query_start_loc.tolist()
    for index, (length, page) in enumerate(zip(batch.seq_lens.tolist(), batch.page_table_starts.tolist(), strict=True)):
        keys = pool[batch.page_table[page : page - (-length // page_size)]].flatten(0, 3)[:length].float()
        step = max(1, SCORES // (heads * length))
        for start in range(starts[index], starts[index + 1], step):
            rows = slice(start, min(start + step, starts[index + 1]))
            yield rows, keys, torch.arange(length, device=pool.device) <= batch.positions[rows, None]


def _turned(heads: Tensor, turn: RopeSlice) -> Tensor:
    (cos, sin), width = turn.cos_sin[:, None].chunk(2, dim=2), turn.cos_sin.shape[1]
    before, part, after = heads.split([turn.start, width, heads.shape[2] - turn.start - width], dim=2)
    a, b = (part[:, :, 0::2], part[:, :, 1::2]) if turn.interleaved else part.chunk(2, dim=2)
    return torch.cat([before, a * cos - b * sin, b * cos + a * sin, after], dim=2)
