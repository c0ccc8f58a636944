"""The latent kernels over the C++ library."""

from typing import TYPE_CHECKING

from torch import Tensor

from pdserve.kernels.cpu.library import DTYPES, Argument
from pdserve.kernels.interface import ForwardBatch, Norm, PackedWeight
from pdserve.kernels.mla import MLAKernels, RopeSlice

if TYPE_CHECKING:
    from pdserve.kernels.cpu.kernels import CpuKernels


class CpuMLA(MLAKernels):
    def __init__(self, kernels: "CpuKernels") -> None:
        self._stacked, self._call, self._empty = kernels.stacked, kernels._call, kernels._empty

    def write(self, x: Tensor, pool: Tensor, batch: ForwardBatch, norm: Norm, turn: RopeSlice) -> None:
        normed = (norm.weight, norm.bias, len(norm.weight), norm.center, float(norm.eps))
        self._call(
            "write_latent", len(x), x, batch.slot_mapping, pool, x.shape[1], DTYPES[pool.dtype], *normed, *_turn(turn)
        )

    def select_tokens(
        self, q: Tensor, weights: Tensor, pool: Tensor, batch: ForwardBatch, turn: RopeSlice, top_k: int
    ) -> Tensor:
        out, shape = self._empty(len(q), top_k), (weights.shape[1], top_k)
        self._call("select_tokens", len(batch.seq_lens), q, weights, out, *shape, *_keys(pool, batch), *_turn(turn))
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
        heads, top_k = len(absorb.weight), 0 if selection is None else selection.shape[1]
        widths = (max(absorb.in_features, expand.out_features), absorb.out_features, expand.out_features)
        narrow, wide, out = (self._empty(len(q), heads * width) for width in widths)
        fields = (heads, top_k, float(scale), *_keys(pool, batch), *_turn(turn))
        stacks = (*self._stacked(absorb), *self._stacked(expand))
        self._call("latent_attention", len(batch.seq_lens), q, selection, narrow, wide, out, *fields, *stacks)
        return out


def _turn(turn: RopeSlice) -> tuple[Argument, ...]:
    return turn.cos_sin, turn.start, turn.cos_sin.shape[1] // 2, turn.interleaved


def _keys(pool: Tensor, batch: ForwardBatch) -> tuple[Argument, ...]:
    return (
        pool,
        batch.query_start_loc,
        batch.seq_lens,
        batch.page_table_starts,
        batch.page_table,
        *pool.shape[3:],
        DTYPES[pool.dtype],
    )
