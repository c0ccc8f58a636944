"""The torch twins of the recurrent kernels."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from pdserve.kernels.interface import ForwardBatch
from pdserve.kernels.ssm import SCAN_CHUNK, ConvWeight, Decay, GatedNorm, SSMKernels


class ReferenceSSM(SSMKernels):
    def causal_conv1d(self, x: Tensor, taps: ConvWeight, tails: Tensor, batch: ForwardBatch) -> Tensor:
        _, heads, sides, _, _ = tails.shape
        out, earlier = torch.empty_like(x), len(taps.weight) - 1
        kept = tails.squeeze(3).unflatten(3, (earlier, -1)).permute(0, 3, 2, 1, 4)  # (page, token, side, head, channel)
        for rows, page, snapshot, taken in _sequences(batch):
            inputs = torch.cat([kept[page], x[rows].unflatten(1, (sides, heads, -1))])
            out[rows] = (inputs.flatten(1).unfold(0, earlier + 1, 1) * taps.weight.T).sum(2)
            kept[page] = inputs[-earlier:]
            if snapshot >= 0:
                kept[snapshot] = inputs[taken : taken + earlier]
        return functional.silu(out if taps.bias is None else out + taps.bias)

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
        v, k, q, matrices = _by_head(values, keys, pages)
        step = _step(steps, decay)
        read = _scan(q, k, v * step, -decay.rate[:, None, None] * step, None, matrices, batch)
        return (read + skip[:, None, None] * v).transpose(0, 1).flatten(1)

    def gated_delta(
        self, values: Tensor, keys: Tensor, steps: Tensor, decay: Decay, pages: Tensor, batch: ForwardBatch
    ) -> Tensor:
        v, k, q, matrices = _by_head(values, keys, pages)
        k, q = (side * torch.rsqrt(side.square().sum(2, keepdim=True) + 1e-6) for side in (k, q))
        steps, strengths = steps.chunk(2, dim=1)
        logs = -decay.rate[:, None, None] * _step(steps, decay)
        read = _scan(q * q.shape[2] ** -0.5, k, v, logs, strengths.T[:, :, None].sigmoid(), matrices, batch)
        return read.transpose(0, 1).flatten(1)

    def sum_squares(self, x: Tensor, gate: Tensor, norm: GatedNorm, group: int, groups: int) -> Tensor:
        out = x.new_zeros(len(x), groups)
        out[:, group] = (x if norm.before_gate else x * functional.silu(gate)).square().sum(1)
        return out

    def gated_norm(
        self, x: Tensor, gate: Tensor, norm: GatedNorm | None, squares: Tensor | None = None, group: int = 0
    ) -> Tensor:
        gated = x * functional.silu(gate)
        if norm is None:
            return gated
        if squares is None:
            sums = (x if norm.before_gate else gated).unflatten(1, (-1, norm.group_size)).square().sum(2)
            sums = sums.repeat_interleave(norm.group_size, dim=1)
        else:
            sums = squares[:, group, None]
        return gated * torch.rsqrt(sums / norm.group_size + norm.eps) * norm.weight


def _sequences(batch: ForwardBatch) -> Iterator[tuple[slice, int, int, int]]:
    starts = batch.query_start_loc.tolist()
    columns = (batch.state_pages.tolist(), batch.snapshot_pages.tolist(), batch.snapshot_rows.tolist())
    return zip(map(slice, starts, starts[1:]), *columns, strict=True)


def _by_head(values: Tensor, keys: Tensor, pages: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Values, keys and queries as (head, token, dimension), and the pages as (page, head, key, value)."""
    heads = pages.shape[1]
    matrices = pages[:, :, 0, 0].unflatten(2, (-1, values.shape[1] // heads))
    sides = keys.unflatten(1, (2, -1, matrices.shape[2]))
    k, q = sides.repeat_interleave(heads // sides.shape[2], dim=2).permute(1, 2, 0, 3)
    return values.unflatten(1, (heads, -1)).transpose(0, 1), k, q, matrices


def _step(steps: Tensor, decay: Decay) -> Tensor:
    return functional.softplus(steps + decay.bias).clamp(*decay.limits).T[:, :, None]


def _scan(
    q: Tensor, k: Tensor, v: Tensor, logs: Tensor, strengths: Tensor | None, matrices: Tensor, batch: ForwardBatch
) -> Tensor:
    """`logs` are those of the decays. Without strengths, `v` is the update itself."""
    out = torch.empty_like(v)
    for rows, page, snapshot, taken in _sequences(batch):
        for start in range(rows.start, rows.stop, SCAN_CHUNK):
            chunk, matrix = slice(start, min(rows.stop, start + SCAN_CHUNK)), matrices[page]
            queries, keys, updates, log = q[:, chunk], k[:, chunk], v[:, chunk], logs[:, chunk]
            # What is left at each token of the matrix, and of each earlier update. The difference of two running
            # sums would lose a weak decay that follows a strong one.
            carried, left = log.cumsum(1).exp(), log.expand(-1, -1, log.shape[1]).tril(-1).cumsum(1).exp().tril()
            if strengths is not None:
                wanted = strengths[:, chunk] * (updates - carried * (keys @ matrix))
                overlaps = strengths[:, chunk] * left * (keys @ keys.mT)
                updates = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
            out[:, chunk] = carried * (queries @ matrix) + (left * (queries @ keys.mT)) @ updates
            for target, last in ((snapshot, rows.start + taken - 1), (page, chunk.stop - 1)):
                if target >= 0 and start <= last < chunk.stop:
                    added = keys.mT @ (left[:, last - start, :, None] * updates)
                    matrices[target] = carried[:, last - start, None] * matrix + added
    return out
