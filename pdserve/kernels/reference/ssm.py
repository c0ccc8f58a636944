"""The reference kernels of Mamba-2 and the gated delta net."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.ssm import SCAN_CHUNK, ConvWeight, DecayParams, GatedNorm, SSMKernels


class ReferenceSSM(SSMKernels):
    def causal_conv1d(self, x: Tensor, conv: ConvWeight, conv_state: Tensor, batch: ForwardBatch) -> Tensor:
        _, heads, sides, _, _ = conv_state.shape
        out = torch.empty_like(x)
        earlier = len(conv.weight) - 1
        # A view of the state as (page, token, side, head, channel).
        kept = conv_state.squeeze(3).unflatten(3, (earlier, -1)).permute(0, 3, 2, 1, 4)
        for rows, source, page, snapshot, snapshot_row in _runs(batch):
            inputs = torch.cat([kept[source], x[rows].unflatten(1, (sides, heads, -1))])
            out[rows] = (inputs.flatten(1).unfold(0, earlier + 1, 1) * conv.weight.T).sum(2)
            kept[page] = inputs[-earlier:]
            if snapshot >= 0:
                kept[snapshot] = inputs[snapshot_row : snapshot_row + earlier]
        return functional.silu(out if conv.bias is None else out + conv.bias)

    def mamba(
        self,
        values: Tensor,
        keys: Tensor,
        dt: Tensor,
        decay: DecayParams,
        skip: Tensor,
        state: Tensor,
        batch: ForwardBatch,
    ) -> Tensor:
        v, k, q, matrices = _by_head(values, keys, state)
        step = _step(dt, decay)
        read = _scan(q, k, v * step, -decay.rate[:, None, None] * step, None, matrices, batch)
        return (read + skip[:, None, None] * v).transpose(0, 1).flatten(1)

    def gated_delta(
        self, values: Tensor, keys: Tensor, dt: Tensor, decay: DecayParams, state: Tensor, batch: ForwardBatch
    ) -> Tensor:
        v, k, q, matrices = _by_head(values, keys, state)
        k, q = (side * torch.rsqrt(side.square().sum(2, keepdim=True) + 1e-6) for side in (k, q))
        dt, betas = dt.chunk(2, dim=1)
        log_decays = -decay.rate[:, None, None] * _step(dt, decay)
        read = _scan(q * q.shape[2] ** -0.5, k, v, log_decays, betas.T[:, :, None].sigmoid(), matrices, batch)
        return read.transpose(0, 1).flatten(1)

    def sum_squares(self, x: Tensor, gate: Tensor, norm: GatedNorm, group: int, num_groups: int) -> Tensor:
        out = x.new_zeros(len(x), num_groups)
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


class _Run(NamedTuple):
    """Rows of one sequence that take its state from one page to another, which may be the same."""

    rows: slice
    source_page: int
    target_page: int
    snapshot_page: int  # or -1
    snapshot_rows: int


def _runs(batch: ForwardBatch) -> Iterator[_Run]:
    """A run for each sequence, or for each row of a sequence that has drafts."""
    starts = batch.query_start_loc.tolist()
    draft_pages = batch.draft_state_pages.tolist()
    columns = (batch.state_pages.tolist(), batch.snapshot_pages.tolist(), batch.snapshot_rows.tolist())
    for start, stop, page, snapshot_page, snapshot_rows in zip(starts[:-1], starts[1:], *columns, strict=True):
        if draft_pages[stop - 1] < 0:
            yield _Run(slice(start, stop), page, page, snapshot_page, snapshot_rows)
            continue
        source_page = page
        for row, target_page in enumerate([page, *draft_pages[start + 1 : stop]], start):
            is_snapshot = row + 1 == start + snapshot_rows
            yield _Run(slice(row, row + 1), source_page, target_page, snapshot_page if is_snapshot else -1, 1)
            source_page = target_page


def _by_head(values: Tensor, keys: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Values, keys and queries as (head, token, dimension), and the pages as (page, head, key, value)."""
    heads = state.shape[1]
    matrices = state[:, :, 0, 0].unflatten(2, (-1, values.shape[1] // heads))
    sides = keys.unflatten(1, (2, -1, matrices.shape[2]))
    k, q = sides.repeat_interleave(heads // sides.shape[2], dim=2).permute(1, 2, 0, 3)
    return values.unflatten(1, (heads, -1)).transpose(0, 1), k, q, matrices


def _step(dt: Tensor, decay: DecayParams) -> Tensor:
    """The step sizes, as (head, token, 1)."""
    return functional.softplus(dt + decay.bias).clamp(*decay.limits).T[:, :, None]


def _scan(
    q: Tensor, k: Tensor, v: Tensor, log_decays: Tensor, betas: Tensor | None, matrices: Tensor, batch: ForwardBatch
) -> Tensor:
    """The recurrence as matrix products, a chunk at a time. Without `betas`, `v` is the update itself."""
    out = torch.empty_like(v)
    for rows, source, page, snapshot, snapshot_row in _runs(batch):
        for start in range(rows.start, rows.stop, SCAN_CHUNK):
            chunk = slice(start, min(rows.stop, start + SCAN_CHUNK))
            matrix = matrices[source if start == rows.start else page]
            queries = q[:, chunk]
            keys = k[:, chunk]
            updates = v[:, chunk]
            log = log_decays[:, chunk]
            # What is left at each token of the matrix, and of each earlier update. The difference of two running
            # sums would lose a weak decay that follows a strong one.
            carried = log.cumsum(1).exp()
            left = log.expand(-1, -1, log.shape[1]).tril(-1).cumsum(1).exp().tril()
            if betas is not None:
                wanted = betas[:, chunk] * (updates - carried * (keys @ matrix))
                overlaps = betas[:, chunk] * left * (keys @ keys.mT)
                updates = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
            out[:, chunk] = carried * (queries @ matrix) + (left * (queries @ keys.mT)) @ updates
            for target, last in ((snapshot, rows.start + snapshot_row - 1), (page, chunk.stop - 1)):
                if target >= 0 and start <= last < chunk.stop:
                    added = keys.mT @ (left[:, last - start, :, None] * updates)
                    matrices[target] = carried[:, last - start, None] * matrix + added
    return out
