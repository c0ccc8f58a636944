"""Packs the KV cache in a *wire type* for the way between two pools, and unpacks it.

That is needed when the pools have different types, or with `--wire-dtype int8`. A packed row is never longer than the
receiver's own, so a page's rows land at the front of that page, and are converted in place.
"""

import torch
from torch import Tensor

from pdserve.kernels.reference.transfer import HostTransfers, TorchTransfers
from pdserve.kernels.transfer import TransferKernels
from pdserve.state.pool import StatePool


def kernels_for(pool: StatePool) -> TransferKernels:
    """The kernels that pack, unpack and take checksums on a pool's device."""
    if pool.region.kind == "cuda":
        from pdserve.kernels.cuda.transfer import TritonTransfers

        return TritonTransfers()
    return HostTransfers() if pool.region.kind == "cpu" else TorchTransfers()


def pack(pool: StatePool, component: int, row_indexes: Tensor, wire_dtype: str, out: Tensor) -> None:
    """Gather these rows of a component into `out`, which has exactly the bytes that they take in the wire type."""
    all_rows = pool.component(component).flatten(0, -2)
    kernels_for(pool).pack(all_rows, row_indexes, wire_dtype, out)


def unpack(pool: StatePool, component: int, pages: list[int], wire_dtype: str) -> None:
    """Convert these pages of a component from the wire type to the pool's, in every layer."""
    shard = pool.shards[component]
    if shard.layers and wire_dtype != shard.dtype:
        rows_by_page = pool.component(component).flatten(2, -2)
        kernels_for(pool).unpack(rows_by_page, torch.tensor(pages), wire_dtype)
