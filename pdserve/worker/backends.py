"""Starts a worker's transfer backends on its pool."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed

from pdserve import transport
from pdserve.config import WorkerConfig
from pdserve.worker.loop import Loop
from transfer_backends import Backend, Region


def start_backends(config: WorkerConfig, keys: tuple[bytes, ...], pool: Region, loop: Loop) -> dict[str, Backend]:
    options = dataclasses.replace(
        transport.options(config, keys),
        staging=partial(_lend, loop),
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
def _lend(loop: Loop, nbytes: int) -> Iterator[Region]:
    region = Region(nbytes)
    with loop.ledger() as ledger:
        ledger.lend(region, nbytes)
    try:
        yield region
    finally:
        with loop.ledger() as ledger:
            ledger.take_back(region)
