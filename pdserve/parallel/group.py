"""Ranks that compute together. Every member must make the same calls in the same order."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from pdserve.errors import one_line
from pdserve.kernels.interface import Kernels

POINT_TO_POINT_DEVICES = ("cpu",)  # devices whose sums are sends and receives
ONE_TRIP_BYTES = 1 << 19  # a sum that would send more takes two trips, and each member adds up only its part


class LostRankError(Exception):
    pass


@contextmanager
def reporting_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo has no narrower kind for a connection that has closed
        raise LostRankError(one_line(error)) from error


class ParallelGroup:
    """With no process group it is one rank alone, and every collective returns its input."""

    def __init__(self, processes: Any = None) -> None:
        self._processes = processes
        self.rank: int = 0 if processes is None else processes.rank()
        self.size: int = 1 if processes is None else processes.size()
        self._rows = [0] * self.size  # that each member gave to the last `stack`

    def all_reduce(self, kernels: Kernels, x: Tensor) -> Tensor:
        """The same on every member, bit for bit. It may overwrite `x`."""
        return x if self.size == 1 else kernels.host_call(self._sum, x, *x.shape)

    def broadcast(self, x: Tensor) -> Tensor:
        """The first member's, into every member's `x`."""
        if self.size > 1:
            with reporting_lost_ranks():
                self._processes.broadcast([x]).wait()
        return x

    def gather(self, kernels: Kernels, x: Tensor, width: int) -> Tensor:
        """Each member's `span` of `width` columns, side by side. Only the first member's result is whole."""
        widths = [len(shard_range(width, rank, self.size)) for rank in range(self.size)]

        def join(own: Tensor) -> Tensor:
            if self.rank:
                self._send(own, 0)
                return own.new_empty(len(own), width)
            return torch.cat([own, *(self._receive(rank, own, widths[rank]) for rank in range(1, self.size))], 1)

        return x if self.size == 1 else kernels.host_call(join, x, len(x), width)

    def all_gather(self, kernels: Kernels, x: Tensor) -> Tensor:
        """The rows of all members, who may have different numbers of them, end to end."""
        return x if self.size == 1 else kernels.host_call(self._stack, x, self.size * len(x), x.shape[1])

    def reduce_scatter(self, kernels: Kernels, stacked: Tensor, like: Tensor) -> Tensor:
        """The sum over the members of the rows that this one gave to the last `stack`, which were `like`."""

        def own_rows(rows: Tensor) -> Tensor:
            return self._sum(rows).narrow(0, sum(self._rows[: self.rank]), self._rows[self.rank])

        return stacked if self.size == 1 else kernels.host_call(own_rows, stacked, len(like), stacked.shape[1])

    def send_next(self, kernels: Kernels, x: Tensor) -> None:
        """To the next member."""
        kernels.host_call(lambda rows: self._send(rows, self.rank + 1)[:, :0], x, len(x), 0)

    def recv_prev(self, kernels: Kernels, like: Tensor, width: int) -> Tensor:
        """From the member before: a row for each of `like`."""
        return kernels.host_call(lambda rows: self._receive(self.rank - 1, rows, width), like, len(like), width)

    def _sum(self, x: Tensor) -> Tensor:
        """On a CPU it adds in the order of the members: gloo's all-reduce is slower, and its order varies."""
        x = x.float()
        if x.device.type not in POINT_TO_POINT_DEVICES:
            return self._all_reduce(x)
        whole, divided = x.view(-1), x.nbytes * (self.size - 1) > ONE_TRIP_BYTES
        parts = whole.tensor_split(self.size) if divided else [whole] * self.size
        own = parts[self.rank]
        terms = [own if rank == self.rank else torch.empty_like(own) for rank in range(self.size)]
        self._exchange(parts, terms)
        own.copy_(reduce(Tensor.add_, terms))
        if divided:
            self._exchange([own] * self.size, parts)
        return x

    def _all_reduce(self, x: Tensor) -> Tensor:
        if x.numel():
            with reporting_lost_ranks():
                self._processes.allreduce([x]).wait()  # it is the stream that waits
        return x

    def _stack(self, x: Tensor) -> Tensor:
        counts = torch.full((self.size, 1), len(x))
        self._exchange([counts[self.rank]] * self.size, counts.unbind())
        self._rows = counts.view(-1).tolist()
        stacked = x.new_zeros(sum(self._rows), x.shape[1])
        parts = stacked.split(self._rows)
        parts[self.rank].copy_(x)
        if x.device.type not in POINT_TO_POINT_DEVICES:  # an all-gather needs parts of one size
            return self._all_reduce(stacked)
        self._exchange([parts[self.rank]] * self.size, parts)
        return stacked

    def _exchange(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        """Sends each other member its entry of `outgoing`, and fills its entry of `incoming`."""
        others = [rank for rank in range(self.size) if rank != self.rank]
        with reporting_lost_ranks():
            pending = [self._processes.recv([incoming[rank]], rank, 0) for rank in others if incoming[rank].numel()]
            pending += [self._processes.send([outgoing[rank]], rank, 0) for rank in others if outgoing[rank].numel()]
            for work in pending:
                work.wait()

    def _send(self, x: Tensor, rank: int) -> Tensor:
        if x.numel():
            with reporting_lost_ranks():
                self._processes.send([x], rank, 0).wait()
        return x

    def _receive(self, rank: int, like: Tensor, width: int) -> Tensor:
        x = like.new_empty(len(like), width, dtype=torch.float32)
        if x.numel():
            with reporting_lost_ranks():
                self._processes.recv([x], rank, 0).wait()
        return x


def shard_range(count: int, rank: int, ranks: int) -> range:
    """A rank's part of things that need not divide evenly."""
    return range(rank * count // ranks, (rank + 1) * count // ranks)
