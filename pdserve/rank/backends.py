"""Starts a rank's transfer backends on its pool."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed

from pdserve import transport
from pdserve.config import WorkerConfig
from pdserve.rank.streams import device_copy
from pdserve.rank.transfers import Transfers
from transfer_backends import Backend, Region


def start_backends(
    config: WorkerConfig, keys: tuple[bytes, ...], pool: Region, transfers: Transfers, rank: int, ranks: int
) -> dict[str, Backend]:
    """`rank` counts among the `ranks` of this node."""
    transfers.warm_up()
    options = dataclasses.replace(
        transport.options(config, keys),
        port=config.transfer_port and config.transfer_port + rank,
        rank=rank,
        ranks=ranks,
        staging=partial(_lend, transfers),
        device_copy=device_copy(transfers.pool),
        start_collectives=partial(start_collectives, pool.device),
    )
    backends = {}
    for name, backend in transport.choose(config).items():
        with transport.starting(name):
            backends[name] = backend(pool, options)
    return backends


def start_collectives(device: str) -> None:
    """A process group makes its communicator at its first collective. A worker of one rank has no group."""
    if torch.distributed.is_initialized():
        ranks = [torch.zeros(1, device=device) for _ in range(torch.distributed.get_world_size())]
        torch.distributed.all_gather(ranks, torch.zeros(1, device=device))


@contextmanager
def _lend(transfers: Transfers, nbytes: int) -> Iterator[Region]:
    region = Region(nbytes)
    with transfers.staging() as staging:
        staging.lend(region, nbytes)
    try:
        yield region
    finally:
        with transfers.staging() as staging:
            staging.take_back(region)
