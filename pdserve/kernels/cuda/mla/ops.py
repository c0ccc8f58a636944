"""The MLA kernels in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, await_inputs, dot, downcast, release_next, scale_and_bias
from pdserve.kernels.cuda.mla.attention import attend_latents
from pdserve.kernels.cuda.mla.indexer import select_keys
from pdserve.kernels.cuda.mla.rope import rope_and_write, rope_heads
from pdserve.kernels.cuda.quantized.matmul import quantized_each_head
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2, operand_type
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.mla import MLAKernels, RopeSlice
from pdserve.kernels.weights import Norm, PackedWeight


class TritonMLA(MLAKernels):
    max_seq_len: int | None = None
    """No sequence of the coming step is longer. It sizes the indexer's scratch memory and the split of the keys."""

    def __init__(self, target: GpuTarget, dtype: torch.dtype) -> None:
        self._target = target
        self._dtype = dtype

    def write(self, x: Tensor, kv_cache: Tensor, batch: ForwardBatch, norm: Norm, rope: RopeSlice) -> None:
        if len(x):
            rope_and_write(self._target, x, kv_cache, batch.slot_mapping, norm, rope)

    def select_tokens(
        self, q: Tensor, weights: Tensor, kv_cache: Tensor, batch: ForwardBatch, rope: RopeSlice, top_k: int
    ) -> Tensor:
        if not len(q):
            return q.new_empty(0, top_k, dtype=torch.float32)
        queries = q.new_empty(*weights.shape, kv_cache.shape[4], dtype=operand_type(kv_cache))
        rope_heads(self._target, q, rope, queries)
        return select_keys(self._target, queries, weights, kv_cache, batch, top_k, self._max_seq_len(kv_cache, batch))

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
        rows = len(q)
        heads = len(w_uk.weight)
        out = q.new_empty(rows, heads, w_uv.out_features, dtype=self._dtype)
        if rows:
            queries = q.new_empty(rows, heads, kv_cache.shape[4], dtype=operand_type(kv_cache))
            multiply_each_head(self._target, q.unflatten(1, (heads, -1)), w_uk, queries)
            rope_heads(self._target, q, rope, queries, skip=rope.start)
            means = self._attend_latents(queries, kv_cache, batch, w_uk.out_features, scale, topk_indices)
            multiply_each_head(self._target, means, w_uv, out)
        return out.flatten(1)

    def _attend_latents(
        self,
        queries: Tensor,
        kv_cache: Tensor,
        batch: ForwardBatch,
        rank: int,
        scale: float,
        topk_indices: Tensor | None,
    ) -> Tensor:
        """From absorbed queries to the weighted means of the latents, of shape (row, head, latent) and any type.

        The queries are (row, head, latent + RoPE part) in `operand_type(kv_cache)`, with at least one row. The result
        is contiguous.
        """
        out = queries.new_empty(*queries.shape[:2], rank, dtype=self._dtype)
        attend_latents(
            self._target, queries, kv_cache, batch, scale, topk_indices, self._max_seq_len(kv_cache, batch), out
        )
        return out

    def _max_seq_len(self, kv_cache: Tensor, batch: ForwardBatch) -> int:
        """A bound on the batch's longest sequence that needs no read from the device."""
        return max(1, len(batch.page_table) * kv_cache.shape[3] if self.max_seq_len is None else self.max_seq_len)


def multiply_each_head(target: GpuTarget, x: Tensor, stack: PackedWeight, out: Tensor) -> None:
    """The start of each head of `x`, times that head's weight, into the start of that head of `out`."""
    if stack.scheme is not None:
        quantized_each_head(target, x, stack, out)
        return
    rows, heads, _ = x.shape
    exact = stack.weight.dtype is torch.float32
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
        **target.pdl_options,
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
    PDL: constexpr,
) -> None:
    """A batched matmul over heads. A program has one tile of one head's result."""
    STRIPS: constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    release_next(PDL)
    row = tl.program_id(0) // STRIPS * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % STRIPS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    vector = row.to(tl.int64) * HEADS + tl.program_id(1)
    line = tl.program_id(1) * WIDTH + column
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    await_inputs(PDL)
    for start in range(0, DEPTH, STEP):
        along = start + tl.arange(0, STEP)
        a = tl.load(x + vector * X_STRIDE + along[None, :], (row < rows) & (along[None, :] < DEPTH), 0.0)
        b = tl.load(weights + line * DEPTH + along[:, None], (column < WIDTH) & (along[:, None] < DEPTH), 0.0)
        if a.dtype != b.dtype:
            a = downcast(a.to(tl.float32), weights)
        total = dot(a, b, total)
    total = scale_and_bias(total, scale, bias, line, column < WIDTH)
    tl.store(out + vector * OUT_STRIDE + column, downcast(total, out), (row < rows) & (column < WIDTH))
