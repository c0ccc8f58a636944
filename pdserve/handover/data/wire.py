"""State in a type other than its pool's, for the way between two pools.

A packed row is never longer than the receiver's own, so a page's rows land at the front of that page, and are
converted there.
"""

import torch
from torch import Tensor

from pdserve.kernels.reference.transfer import HostTransfers, TorchTransfers
from pdserve.kernels.transfer import TransferKernels
from pdserve.state.pool import StatePool


def kernels_for(pool: StatePool) -> TransferKernels:
    if pool.region.kind == "cuda":
        from pdserve.kernels.cuda.transfer import TritonTransfers

        return TritonTransfers()
    return HostTransfers() if pool.region.kind == "cpu" else TorchTransfers()


def pack(pool: StatePool, component: int, numbers: Tensor, wire: str, out: Tensor) -> None:
    """The component's rows with these numbers. `out` is bytes, as many as they take."""
    kernels_for(pool).pack(pool.component(component).flatten(0, -2), numbers, wire, out)


def unpack(pool: StatePool, component: int, pages: list[int], wire: str) -> None:
    if (block := pool.shards[component]).layers and wire != block.dtype:
        kernels_for(pool).unpack(pool.component(component).flatten(2, -2), torch.tensor(pages), wire)
