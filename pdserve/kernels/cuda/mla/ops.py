"""The latent kernels in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, await_inputs, dot, downcast, release_next, scale_and_bias
from pdserve.kernels.cuda.mla.attention import attend_latents
from pdserve.kernels.cuda.mla.indexer import select_keys
from pdserve.kernels.cuda.mla.rope import rope_and_write, rope_heads
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2, operand_type
from pdserve.kernels.interface import ForwardBatch, Norm, PackedWeight
from pdserve.kernels.mla import MLAKernels, RopeSlice


class TritonMLA(MLAKernels):
    max_seq_len: int | None = None
    """No sequence of the coming step is longer. It sizes the indexer's scratch memory and the split of the keys."""

    def __init__(self, target: GpuTarget, dtype: torch.dtype) -> None:
        self._target, self._dtype = target, dtype

    def write(self, x: Tensor, pool: Tensor, batch: ForwardBatch, norm: Norm, turn: RopeSlice) -> None:
        if len(x):
            rope_and_write(self._target, x, pool, batch.slot_mapping, norm, turn)

    def select_tokens(
        self, q: Tensor, weights: Tensor, pool: Tensor, batch: ForwardBatch, turn: RopeSlice, top_k: int
    ) -> Tensor:
        if not len(q):
            return q.new_empty(0, top_k, dtype=torch.float32)
        queries = q.new_empty(*weights.shape, pool.shape[4], dtype=operand_type(pool))
        rope_heads(self._target, q, turn, queries)
        return select_keys(self._target, queries, weights, pool, batch, top_k, self._bound(pool, batch))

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
        rows, heads = len(q), len(absorb.weight)
        out = q.new_empty(rows, heads, expand.out_features, dtype=self._dtype)
        if rows:
            queries = q.new_empty(rows, heads, pool.shape[4], dtype=operand_type(pool))
            self._each_head(q.unflatten(1, (heads, -1)), absorb, queries)
            rope_heads(self._target, q, turn, queries, skip=turn.start)
            self._each_head(self._means(queries, pool, batch, absorb.out_features, scale, selection), expand, out)
        return out.flatten(1)

    def _means(
        self, queries: Tensor, pool: Tensor, batch: ForwardBatch, rank: int, scale: float, selection: Tensor | None
    ) -> Tensor:
        """From (row, head, latent + turned) in `operand_type(pool)` to (row, head, latent), contiguous and of any type.

        There is at least one row.
        """
        out = queries.new_empty(*queries.shape[:2], rank, dtype=self._dtype)
        attend_latents(self._target, queries, pool, batch, scale, selection, self._bound(pool, batch), out)
        return out

    def _bound(self, pool: Tensor, batch: ForwardBatch) -> int:
        return max(1, len(batch.page_table) * pool.shape[3] if self.max_seq_len is None else self.max_seq_len)

    def _each_head(self, x: Tensor, stack: PackedWeight, out: Tensor) -> None:
        """The start of each head of `x`, times that head's weight, into the start of that head of `out`."""
        (rows, heads, _), exact = x.shape, stack.weight.dtype is torch.float32
        tile = (16, 64, 32) if exact else (16, 64, 128) if rows <= 64 else (64, 128, 64)
        _each_head[(cdiv(rows, tile[0]) * cdiv(stack.out_features, tile[1]), heads)](
            *(x, stack.weight, stack.scale, stack.bias, out, rows, heads, x.shape[2], out.shape[2]),
            *(
                stack.in_features,
                stack.out_features,
                tile[0],
                tile[1],
                min(tile[2], next_power_of_2(stack.in_features, 16)),
            ),
            **self._target.pdl_options,
        )


@triton.jit(do_not_specialize=["rows"])
def _each_head(
    x: Pointer,
    weights: Pointer,
    scale: Pointer,
    bias: Pointer,
    out: Pointer,
    rows: Value,
    HEADS: constexpr,
    X_STRIDE: constexpr,
    OUT_STRIDE: constexpr,
    DEPTH: constexpr,
    WIDTH: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    STEP: constexpr,
    EARLY: constexpr,
) -> None:
    STRIPS: constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    release_next(EARLY)
    row = tl.program_id(0) // STRIPS * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % STRIPS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    vector, line = row.to(tl.int64) * HEADS + tl.program_id(1), tl.program_id(1) * WIDTH + column
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    await_inputs(EARLY)
    for start in range(0, DEPTH, STEP):
        along = start + tl.arange(0, STEP)
        a = tl.load(x + vector * X_STRIDE + along[None, :], (row < rows) & (along[None, :] < DEPTH), 0.0)
        b = tl.load(weights + line * DEPTH + along[:, None], (column < WIDTH) & (along[:, None] < DEPTH), 0.0)
        if a.dtype != b.dtype:
            a = downcast(a.to(tl.float32), weights)
        total = dot(a, b, total)
    total = scale_and_bias(total, scale, bias, line, column < WIDTH)
    tl.store(out + vector * OUT_STRIDE + column, downcast(total, out), (row < rows) & (column < WIDTH))
