"""Packs the KV cache in a *wire type* for the way between two pools, and unpacks it.

That is needed when the pools have different types, or with `--wire-dtype int8`. A packed row is never longer than the
receiver's own, so a page's rows land at the front of that page, and are converted in place.

FP8 crosses as an FP8 pool holds it: divided by the checkpoint's KV scales. A wider pool converts on its own side.
"""

import torch
from torch import Tensor

from pdserve.kernels.overflow import downcast
from pdserve.kernels.reference.transfer import HostTransfers, TorchTransfers
from pdserve.kernels.transfer import TransferKernels
from pdserve.state.pool import StatePool

SCALED_BYTES = 4 << 20  # of pages that are scaled at a time


def kernels_for(pool: StatePool) -> TransferKernels:
    """The kernels that pack, unpack and take checksums on a pool's device."""
    if pool.region.kind == "cuda":
        from pdserve.kernels.cuda.transfer import TritonTransfers

        return TritonTransfers()
    return HostTransfers() if pool.region.kind == "cpu" else TorchTransfers()


def pack(pool: StatePool, component: int, row_indexes: Tensor, wire_dtype: str, out: Tensor) -> None:
    """Gather these rows of a component into `out`, which has exactly the bytes that they take in the wire type."""
    all_rows = pool.component(component).flatten(0, -2)
    scales = _wire_scales(pool, component, wire_dtype)
    if scales is None:
        kernels_for(pool).pack(all_rows, row_indexes, wire_dtype, out)
        return
    shard = pool.shards[component]
    layers = row_indexes // (shard.num_pages * shard.rows_per_page)
    sides = row_indexes // shard.page_size % shard.sides
    rows = all_rows[row_indexes.to(pool.device)] / scales[layers, sides, None].to(pool.device)
    kernels_for(pool).pack(rows.to(all_rows.dtype), torch.arange(len(rows)), wire_dtype, out)


def unpack(pool: StatePool, component: int, pages: list[int], wire_dtype: str) -> None:
    """Convert these pages of a component from the wire type to the pool's, in every layer."""
    shard = pool.shards[component]
    if shard.layers and wire_dtype != shard.dtype:
        rows_by_page = pool.component(component).flatten(2, -2)
        kernels_for(pool).unpack(rows_by_page, torch.tensor(pages), wire_dtype)
        if (scales := _wire_scales(pool, component, wire_dtype)) is not None:
            _scale_pages(pool.component(component), pages, scales)


def _wire_scales(pool: StatePool, component: int, wire_dtype: str) -> Tensor | None:
    return pool.fp8_scales(component) if wire_dtype == "float8_e4m3fn" else None


def _scale_pages(state: Tensor, pages: list[int], scales: Tensor) -> None:
    """Multiplies these pages of (layer, page, head, side, token, dimension) by a scale for each layer and side."""
    factors = scales.to(state.device)[:, None, None, :, None, None]
    pages_at_once = max(1, SCALED_BYTES // state[:, 0].nbytes)
    for some_pages in torch.tensor(pages, device=state.device).split(pages_at_once):
        state[:, some_pages] = downcast(state[:, some_pages] * factors, state.dtype)
