"""Starts a rank's transfer backends on its pool."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed

from pdserve.config import WorkerConfig
from pdserve.handover.data import backend_choice
from pdserve.handover.data.streams import device_copy
from pdserve.handover.data.transfers import TransferExecutor
from transfer_backends import Backend, Region


def start_backends(
    config: WorkerConfig,
    keys: tuple[bytes, ...],
    pool: Region,
    transfers: TransferExecutor,
    local_rank: int,
    num_local_ranks: int,
) -> dict[str, Backend]:
    """The running backends of one rank, by name and best first. `local_rank` counts among the ranks of this node."""
    transfers.warm_up()
    options = dataclasses.replace(
        backend_choice.backend_options(config, keys),
        port=config.transfer_port + local_rank if config.transfer_port else 0,
        rank=local_rank,
        ranks=num_local_ranks,
        staging=partial(_lend_staging_memory, transfers),
        device_copy=device_copy(transfers.pool),
        start_collectives=partial(start_collectives, pool.device),
    )
    backends = {}
    for name, backend in backend_choice.choose_backends(config).items():
        with backend_choice.reporting_startup_errors(name):
            backends[name] = backend(pool, options)
    return backends


def start_collectives(device: str) -> None:
    """Make the process group's communicator, for backends that must start after it.

    It is made at the group's first collective. A worker of one rank has no group.
    """
    if torch.distributed.is_initialized():
        gathered = [torch.zeros(1, device=device) for _ in range(torch.distributed.get_world_size())]
        torch.distributed.all_gather(gathered, torch.zeros(1, device=device))


@contextmanager
def _lend_staging_memory(transfers: TransferExecutor, nbytes: int) -> Iterator[Region]:
    """Host memory for a backend's link or inlet, which the staging ledger counts while it is in use."""
    region = Region(nbytes)
    with transfers.staging() as staging:
        staging.lend(region, nbytes)
    try:
        yield region
    finally:
        with transfers.staging() as staging:
            staging.take_back(region)
