"""The recurrent kernels over the C++ library. Arguments follow the structs in csrc/, field by field."""

from typing import TYPE_CHECKING

from torch import Tensor

from pdserve.kernels.interface import ForwardBatch
from pdserve.kernels.ssm import ConvWeight, Decay, GatedNorm, SSMKernels

if TYPE_CHECKING:
    from pdserve.kernels.cpu.kernels import CpuKernels


class CpuSSM(SSMKernels):
    def __init__(self, kernels: "CpuKernels") -> None:
        self._call, self._empty = kernels._call, kernels._empty

    def causal_conv1d(self, x: Tensor, taps: ConvWeight, tails: Tensor, batch: ForwardBatch) -> Tensor:
        _, heads, sides, _, _ = tails.shape
        out, shape = self._empty(*x.shape), (heads, sides, x.shape[1] // (heads * sides), len(taps.weight))
        self._call("convolve", len(batch.state_pages), *_tables(batch), x, taps.weight, taps.bias, tails, out, *shape)
        return out

    def mamba(
        self,
        values: Tensor,
        keys: Tensor,
        steps: Tensor,
        decay: Decay,
        skip: Tensor,
        pages: Tensor,
        batch: ForwardBatch,
    ) -> Tensor:
        return self._scan(values, keys, steps, decay, skip, pages, batch)

    def gated_delta(
        self, values: Tensor, keys: Tensor, steps: Tensor, decay: Decay, pages: Tensor, batch: ForwardBatch
    ) -> Tensor:
        return self._scan(values, keys, steps, decay, None, pages, batch)

    def sum_squares(self, x: Tensor, gate: Tensor, norm: GatedNorm, group: int, groups: int) -> Tensor:
        out = self._empty(len(x), groups)
        self._call("group_squares", len(x), x, None if norm.before_gate else gate, out, x.shape[1], group, groups)
        return out

    def gated_norm(
        self, x: Tensor, gate: Tensor, norm: GatedNorm | None, squares: Tensor | None = None, group: int = 0
    ) -> Tensor:
        out, part = self._empty(*x.shape), (squares, group, 0 if squares is None else squares.shape[1])
        fields = (
            (norm.weight, norm.group_size, norm.before_gate, float(norm.eps)) if norm else (None, x.shape[1], True, 0.0)
        )
        self._call("gated_norm", len(x), x, gate, out, x.shape[1], *part, *fields)
        return out

    def _scan(
        self,
        values: Tensor,
        keys: Tensor,
        steps: Tensor,
        decay: Decay,
        skip: Tensor | None,
        pages: Tensor,
        batch: ForwardBatch,
    ) -> Tensor:
        out, heads = self._empty(*values.shape), pages.shape[1]
        value_dim = values.shape[1] // heads
        key_dim = pages.shape[4] // value_dim
        inputs = (values, keys, steps, decay.rate, decay.bias, skip)
        shape = (heads, keys.shape[1] // (2 * key_dim), key_dim, value_dim)
        self._call(
            "scan", len(batch.state_pages), *_tables(batch), *inputs, pages, out, *shape, *map(float, decay.limits)
        )
        return out


def _tables(batch: ForwardBatch) -> tuple[Tensor, ...]:
    return batch.query_start_loc, batch.state_pages, batch.snapshot_pages, batch.snapshot_rows
