"""The latent kernels over the C++ library."""

from typing import TYPE_CHECKING

from torch import Tensor

from pdserve.kernels.cpu.library import DTYPES, Argument
from pdserve.kernels.interface import Batch, Norm, Packed
from pdserve.kernels.latent import LatentKernels, Turn

if TYPE_CHECKING:
    from pdserve.kernels.cpu.kernels import CpuKernels


class CpuLatent(LatentKernels):
    def __init__(self, kernels: "CpuKernels") -> None:
        self._stacked, self._call, self._empty = kernels.stacked, kernels._call, kernels._empty

    def write(self, x: Tensor, pool: Tensor, batch: Batch, norm: Norm, turn: Turn) -> None:
        normed = (norm.weight, norm.bias, len(norm.weight), norm.center, float(norm.eps))
        self._call("write_latent", len(x), x, batch.slots, pool, x.shape[1], DTYPES[pool.dtype], *normed, *_turn(turn))

    def select(self, q: Tensor, weights: Tensor, pool: Tensor, batch: Batch, turn: Turn, top_k: int) -> Tensor:
        out, shape = self._empty(len(q), top_k), (weights.shape[1], top_k)
        self._call("select_tokens", len(batch.lengths), q, weights, out, *shape, *_keys(pool, batch), *_turn(turn))
        return out

    def attention(
        self,
        q: Tensor,
        pool: Tensor,
        batch: Batch,
        turn: Turn,
        absorb: Packed,
        expand: Packed,
        scale: float,
        selection: Tensor | None = None,
    ) -> Tensor:
        heads, top_k = len(absorb.weight), 0 if selection is None else selection.shape[1]
        widths = (max(absorb.depth, expand.width), absorb.width, expand.width)
        narrow, wide, out = (self._empty(len(q), heads * width) for width in widths)
        fields = (heads, top_k, float(scale), *_keys(pool, batch), *_turn(turn))
        stacks = (*self._stacked(absorb), *self._stacked(expand))
        self._call("latent_attention", len(batch.lengths), q, selection, narrow, wide, out, *fields, *stacks)
        return out


def _turn(turn: Turn) -> tuple[Argument, ...]:
    return turn.rotation, turn.start, turn.rotation.shape[1] // 2, turn.interleaved


def _keys(pool: Tensor, batch: Batch) -> tuple[Argument, ...]:
    return pool, batch.starts, batch.lengths, batch.page_starts, batch.pages, *pool.shape[3:], DTYPES[pool.dtype]
